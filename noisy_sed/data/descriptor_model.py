"""Combines blocks of descriptors into one unit vector per clip, with weights fitted to the training clips."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from noisy_sed.features.base import FeatureSpec
from noisy_sed.features.multi_resolution import GENERAL_BLOCKS
from noisy_sed.features.store import Features
from noisy_sed.features.templates import TemplateDictionary
from noisy_sed.label_quality.comparison import RepresentationScorer, is_better, sample_clips
from noisy_sed.label_quality.feature_space import FeatureNormaliser

STORED_PREFIX = "descriptor_model/"
_TEMPLATE_BLOCK = "templates"
_MAX_FIT_CLIPS = 1500
_CLIPS_PER_CHUNK = 1024
_WEIGHT_STEP, _MAX_WEIGHT_STEPS = 0.2, 6
_STANDARD_ERRORS = 1.0


@dataclasses.dataclass(frozen=True)
class DescriptorModel:
    """The normaliser and the weight of each block that is used, by name. The weights sum to 1."""

    normalisers: Mapping[str, FeatureNormaliser]
    weights: Mapping[str, float]
    dictionary: TemplateDictionary

    @classmethod
    def fit(
        cls, features: Features, spec: FeatureSpec, clip_indices: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> Self:
        """Weights the general blocks equally, and then raises any block while that predicts the labels better.

        Args:
          features: Of all clips, with waveform descriptors.
          spec: Of `features`.
          clip_indices: The training clips, of which at most 1,500 are used.
          labels: Of all clips.
          groups: Of all clips.
        """
        indices = clip_indices[sample_clips(labels[clip_indices], _MAX_FIT_CLIPS)]
        dictionary = TemplateDictionary.fit(features.iterate_clips(indices), len(indices), spec)
        names = [_TEMPLATE_BLOCK, *features.waveform_descriptors[0]]
        blocks = {name: _stack_block(name, features, spec, indices, dictionary) for name in names}
        normalisers = {name: FeatureNormaliser.fit(block, damped=True) for name, block in blocks.items()}
        blocks = {name: normalisers[name].transform(block) for name, block in blocks.items()}
        weights = _search_weights(blocks, RepresentationScorer(labels[indices], groups[indices]))
        return cls({name: normalisers[name] for name in weights}, weights, dictionary)

    def compute_descriptors(self, features: Features, spec: FeatureSpec) -> np.ndarray:
        """Returns a float32 unit vector for each clip of `features`."""
        clip_count, chunks = len(features.arrays), []
        for indices in np.array_split(np.arange(clip_count), -(-clip_count // _CLIPS_PER_CHUNK)):
            blocks = {
                name: normaliser.transform(_stack_block(name, features, spec, indices, self.dictionary))
                for name, normaliser in self.normalisers.items()
            }
            chunks.append(_concatenate_blocks(blocks, self.weights))
        return np.concatenate(chunks)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the model as arrays, whose keys start with `STORED_PREFIX`."""
        arrays = {"names": np.array(list(self.weights)), "weights": np.array(list(self.weights.values()))}
        parts: dict[str, Any] = {"dictionary": self.dictionary, **self.normalisers}
        for name, part in parts.items():
            arrays |= {f"{name}/{field}": values for field, values in part._asdict().items()}
        return {STORED_PREFIX + key: values for key, values in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Inverts `to_arrays`."""

        def read_fields(name: str, fields: Sequence[str]) -> list[np.ndarray]:
            return [arrays[f"{STORED_PREFIX}{name}/{field}"] for field in fields]

        names, weights = (arrays[STORED_PREFIX + key].tolist() for key in ("names", "weights"))
        return cls(
            {name: FeatureNormaliser(*read_fields(name, FeatureNormaliser._fields)) for name in names},
            dict(zip(names, weights, strict=True)),
            TemplateDictionary(*read_fields("dictionary", TemplateDictionary._fields)),
        )

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {self.weights[name]:.0%}" for name in sorted(self.weights, key=lambda name: -self.weights[name])
        )


def _stack_block(
    name: str, features: Features, spec: FeatureSpec, indices: np.ndarray, dictionary: TemplateDictionary
) -> np.ndarray:
    if name == _TEMPLATE_BLOCK:
        return np.stack([dictionary.compute_matches(values, spec) for values in features.iterate_clips(indices)])
    return np.stack([features.waveform_descriptors[index][name] for index in indices])


def _concatenate_blocks(blocks: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> np.ndarray:
    return np.hstack([blocks[name] * weight**0.5 for name, weight in weights.items()], dtype=np.float32)


def _search_weights(blocks: Mapping[str, np.ndarray], scorer: RepresentationScorer) -> dict[str, float]:
    """Greedy forward selection. A block's first step must be significant, and a block that fails is not tried again."""
    weights, names = dict.fromkeys(GENERAL_BLOCKS, 1 / len(GENERAL_BLOCKS)), list(blocks)
    scores = scorer.compute_clip_scores(_concatenate_blocks(blocks, weights))
    raised_names: set[str] = set()
    for _ in range(_MAX_WEIGHT_STEPS):
        reduced = {name: (1 - _WEIGHT_STEP) * weight for name, weight in weights.items()}
        options = {name: reduced | {name: reduced.get(name, 0) + _WEIGHT_STEP} for name in names}
        option_scores = {name: scorer.compute_clip_scores(_concatenate_blocks(blocks, options[name])) for name in names}
        if not (
            names := [
                name
                for name in names
                if is_better(option_scores[name], scores, _STANDARD_ERRORS * (name not in raised_names))
            ]
        ):
            break
        best_name = max(names, key=lambda name: option_scores[name].sum())
        weights, scores = options[best_name], option_scores[best_name]
        raised_names.add(best_name)
    return weights

"""A trained model: everything between a clip's features and its class probabilities."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from noisy_sed.config.builders import create_classifier, create_extractor
from noisy_sed.data.descriptor_model import STORED_PREFIX, DescriptorModel
from noisy_sed.data.patches import Patches, PatchOutputs, average_by_clip, index_patches
from noisy_sed.errors import InputError
from noisy_sed.execution.evaluator import Evaluator
from noisy_sed.execution.loader import BatchLoader
from noisy_sed.execution.sharding import SeedSharding
from noisy_sed.features.base import ClipFeatures, FeatureExtractor
from noisy_sed.features.store import Features
from noisy_sed.inference.rejection import STORED_KEYS, ClipOutputs, UnknownClassRejector
from noisy_sed.models.classifier import InferenceState
from noisy_sed.ops import backend
from noisy_sed.runs.directory import SeedDirectory
from noisy_sed.runs.fingerprints import fingerprint_model
from noisy_sed.runs.stored_trial import StoredTrial, Which
from noisy_sed.tasks import Task

_LOGITS_PER_CLASS_SCORE = 10.0


class EnsembleOutputs(NamedTuple):
    """A model's outputs for some clips."""

    probabilities: np.ndarray  # [seed_count, clip_count, class_count]
    clip_outputs: Sequence[ClipOutputs]  # of each seed
    class_scores: Sequence[np.ndarray]  # of each rejector, [clip_count, class_count]


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """An ensemble of the seeds of one trial. Training writes its final outputs with it, and `predict` uses it.

    Attributes:
      config: The trial's config.
      task: Converts logits to probabilities.
      extractor: Converts clips to features.
      evaluator: Runs the network.
      states: Each seed's weights and standardisation, on the host.
      rejectors: Each seed's kernel classifier. There is one for all seeds if it does not use their embeddings, and
        none unless the weights are the last ones of finished seeds.
      descriptor_model: That of the rejectors, if the extractor has waveform descriptors.
    """

    config: ConfigDict
    task: Task
    extractor: FeatureExtractor
    evaluator: Evaluator
    states: Sequence[InferenceState] = ()
    rejectors: Sequence[UnknownClassRejector] = ()
    descriptor_model: DescriptorModel | None = None

    @classmethod
    def from_trial(cls, trial: StoredTrial, module: nn.Module | None = None) -> Self:
        """Returns the model of `trial` without seeds. `module` is the `model` argument that it was trained with."""
        run_directory, stored = trial.directory.run_directory, trial.record.custom
        if stored["model"] and module is None:
            raise InputError(
                f"{run_directory} was trained with the custom model {stored['model']}. "
                "Open it in Python, with noisy_sed.load(run, model=...)."
            )
        extractor, class_count = create_extractor(trial.config, trial.record.dimensions), len(trial.classes)
        for key, actual in fingerprint_model(trial.config, class_count, extractor, module).items():
            if actual != stored[key]:
                expected = stored[key] or f"a built-in {key}"
                raise InputError(f"{run_directory} was trained with {expected}, not with {actual}.")
        backend.warn_if_gpu_unused()
        classifier = create_classifier(trial.config, class_count, extractor, module)
        return cls(trial.config, trial.task, extractor, Evaluator(classifier, SeedSharding.from_local_devices()))

    def load_seeds(self, trial: StoredTrial, directories: Sequence[SeedDirectory], which: Which = "last") -> Self:
        """Returns a copy with the "last" or "best" weights of the seeds of `trial` in `directories`."""
        states = [trial.read_checkpoint(directory.seed).get_inference_state(which) for directory in directories]
        rejectors, descriptor_model = [], None
        if which == "last" and all(directory.is_finished() for directory in directories):
            if stored := directories[0].read_prefixed_outputs(STORED_PREFIX):
                descriptor_model = DescriptorModel.from_arrays(stored)
            for directory in directories:
                arrays = dict(zip(STORED_KEYS, directory.read_outputs(*STORED_KEYS), strict=True))
                rejectors.append(UnknownClassRejector.from_arrays(arrays))
                if not rejectors[0].uses_model_embeddings:
                    break
        return dataclasses.replace(self, states=states, rejectors=rejectors, descriptor_model=descriptor_model)

    def compute_outputs(self, clip_features: Sequence[ClipFeatures]) -> EnsembleOutputs:
        """Returns the outputs for the extractor's `clip_features`."""
        features = Features.from_clips(clip_features)
        patches, seed_outputs = self.evaluate_patches(features.arrays)
        if self.descriptor_model:
            descriptors = self.descriptor_model.compute_descriptors(features, self.extractor.spec)
        else:
            descriptors = np.stack([self.extractor.compute_descriptors(values) for values in features.arrays])
        return self.classify_clips([self.pool_patches(patches, outputs, descriptors) for outputs in seed_outputs])

    def evaluate_patches(self, features: Sequence[np.ndarray]) -> tuple[Patches, list[PatchOutputs]]:
        """Returns the patches of each clip's stored `features`, and each seed's network outputs for them."""
        evaluator, patch_frames = self.evaluator, self.extractor.patch_frames
        patches = index_patches([len(values) for values in features], patch_frames, self.config.patches.hop_frames)
        # Streamed batches have one shape, so they compile once. An accelerator would wait for them.
        device_gb = None if evaluator.dispatch.on_accelerator else 0
        loader = BatchLoader(Features(features), patch_frames, evaluator.sharding, device_gb)
        slot_indices = [np.arange(len(patches.clip_indices))]
        seed_outputs = (
            evaluator.evaluate_patches(state, loader, patches, slot_indices, with_embeddings=True)[0]
            for state in self._device_states
        )
        return patches, [outputs for outputs in seed_outputs if outputs]

    def pool_patches(
        self, patches: Patches, outputs: PatchOutputs, descriptors: np.ndarray, with_tails: bool = True
    ) -> ClipOutputs:
        """Pools one seed's `outputs` for `patches` over each clip, as `predict.pooling` says.

        Args:
          patches: All patches of the clips.
          outputs: With embeddings.
          descriptors: Shape `[clip_count, size]`.
          with_tails: False omits the tail patches from the logits, as in Fonseca et al. (2019).
        """
        rows = slice(None) if with_tails else ~patches.tail_mask
        weights = outputs.loudness_weights[rows] if self.config.predict.pooling == "loudness" else None
        logits = average_by_clip(outputs.logits[rows], patches.clip_indices[rows], weights)
        return ClipOutputs(descriptors, outputs.embeddings, logits)

    def classify_clips(
        self, clip_outputs: Sequence[ClipOutputs], class_scores: Sequence[np.ndarray] | None = None
    ) -> EnsembleOutputs:
        """Combines the network and the kernel classifier by a weighted geometric mean.

        Args:
          clip_outputs: Of each seed.
          class_scores: The rejectors' scores of the same clips, if already known.
        """
        if class_scores is None:
            pairs = zip(self.rejectors, clip_outputs, strict=False)
            class_scores = [rejector.compute_class_scores(outputs) for rejector, outputs in pairs]
        logits = np.stack([outputs.logits for outputs in clip_outputs])
        if class_scores and (kernel_weight := self.config.predict.kernel_share):
            logits = (1 - kernel_weight) * logits + kernel_weight * _LOGITS_PER_CLASS_SCORE * np.stack(class_scores)
        return EnsembleOutputs(self.task.compute_probabilities(logits), clip_outputs, class_scores)

    @functools.cached_property
    def _device_states(self) -> list[InferenceState]:
        return [self.evaluator.sharding.upload_slots([state]) for state in self.states]

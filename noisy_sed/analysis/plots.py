"""Plots of a training run. Each draws on the matplotlib axes `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from noisy_sed.errors import InputError, format_item_list
from noisy_sed.label_quality.feature_space import FeatureNormaliser
from noisy_sed.methods.registry import create_enabled_methods
from noisy_sed.runs.results import select_evaluation_split
from noisy_sed.runs.stored_trial import Seeds

if TYPE_CHECKING:
    from noisy_sed.analysis.run import Run

_MAX_NAMED_CLASSES, _MAX_LABEL_LENGTH = 40, 28
_MAX_POINTS = 2000
_MAX_IMAGE_COLUMNS = 2000
_MAX_TIMELINE_CLASSES = 4
_AXIS_LABELS = {"train_loss": "Training loss", "validation_accuracy": "Validation accuracy, % of patches"}


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Returns `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def escape_label(name: str) -> str:
    """Shortens `name`, and prevents matplotlib from parsing it as mathtext or hiding it from a legend."""
    text = "".join(character if character.isprintable() else "?" for character in name)
    text = text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"
    return " " * text.startswith("_") + text.replace("$", r"\$")


class Plots:
    """The plots of `run`, available as `run.plot`. `seed` and `seeds` are as in `Run`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def curves(
        self, metric: str = "validation_accuracy", trials: Sequence[str] | None = None, ax: Axes | None = None
    ) -> Axes:
        """Plots the `history` column `metric` of `trials`: the mean and range over seeds, with the methods' stages."""
        history, names = self._run.history, [self._run.trial_name] if trials is None else list(trials)
        if metric not in history:
            raise InputError(f"There is no metric {metric!r}. The metrics are:{format_item_list(history.columns)}")
        ax = get_or_create_axes(ax)
        for name in names:
            methods = create_enabled_methods(self._run.trial(name).config)
            values = history[history.trial == name].groupby("epoch")[metric].agg(["mean", "min", "max"])
            (line,) = ax.plot(values["mean"], marker="." if len(values) < 10 else "", label=name)
            colour = line.get_color()
            ax.fill_between(values.index, values["min"], values["max"], color=colour, alpha=0.2, linewidth=0)
            for row, method in enumerate(methods.values()):
                for epoch in (epoch for epoch in method.get_stage_epochs() if 0 < epoch < len(values)):
                    ax.axvline(epoch + 0.5, color=colour, linestyle=":")
                    position, coordinates = (epoch + 0.5, 0.03 + 0.06 * row), ("data", "axes fraction")
                    ax.annotate(f" {method.name}", position, xycoords=coordinates, color=colour, fontsize="small")
        ax.set(xlabel="Epoch", ylabel=_AXIS_LABELS.get(metric, metric))
        ax.locator_params("x", integer=True)
        if len(names) > 1:
            ax.legend(fontsize="small")
        return ax

    def confusion(self, split: str | None = None, seeds: Seeds = None, ax: Axes | None = None) -> Axes:
        """Plots the confusion matrix of `split`: by default test or, if there is none, validation."""
        trial, classes = self._run.stored_trial, self._run.classes
        split = split or select_evaluation_split(trial.splits)
        if not (mask := trial.splits == split).any():
            raise InputError(f"The run has no {split!r} clips.")
        counts = np.zeros((len(classes), len(classes)), int)
        predictions = trial.task.decode_predictions(self._run.probabilities(seeds).to_numpy())
        np.add.at(counts, (trial.labels[mask], predictions[mask]), 1)
        percentages, ax = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1), get_or_create_axes(ax)
        image = ax.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
        ax.figure.colorbar(image, ax=ax, label="% of the label's clips", shrink=0.8)
        if len(classes) <= _MAX_NAMED_CLASSES:
            names = list(map(escape_label, classes))
            ax.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize="small")
            ax.set_yticks(range(len(names)), names, fontsize="small")
        for row, column in np.argwhere(counts) if len(classes) <= _MAX_NAMED_CLASSES // 2 else ():
            colour = "white" if percentages[row, column] > 55 else "black"
            ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize="x-small")
        ax.set(xlabel="Predicted", ylabel=f"Label, {split} clips")
        return ax

    def losses(self, seed: int | None = None, ax: Axes | None = None) -> Axes:
        """Plots a histogram of the losses in the last pruning round, or else in the last epoch, with the threshold."""
        checkpoint, ax = self._run.stored_trial.read_checkpoint(seed), get_or_create_axes(ax)
        pruning = checkpoint.method_states.get("prune")
        if pruning and np.isfinite(pruning["loss"]).any():
            epochs = pruning["pruned_after"]
            round_mask = np.isfinite(pruning["loss"]) & ((epochs < 0) | (epochs == epochs.max()))
            losses, keep_mask = pruning["loss"][round_mask], epochs[round_mask] < 0
            threshold, threshold_label = losses[keep_mask].max(), "threshold"
            ax.set(xlabel="Lq loss in the last pruning round", ylabel="Clips")
        else:
            losses, keep_mask = checkpoint.previous_epoch["losses"], checkpoint.previous_epoch["keep_mask"]
            threshold = None if keep_mask.all() else np.where(keep_mask, losses, 0).max(1).mean()
            threshold_label = "mean threshold"
            ax.set(xlabel="Loss in the last epoch", ylabel="Patches")
        ax.hist(
            [losses[keep_mask], losses[~keep_mask]], 40, stacked=True, color=["C0", "C3"], label=["kept", "rejected"]
        )
        if threshold is not None:
            ax.axvline(threshold, color="black", linestyle="--", label=threshold_label)
            ax.legend()
        return ax

    def embeddings(self, seed: int | None = None, ax: Axes | None = None) -> Axes:
        """Plots a t-SNE map of up to 2,000 clips, coloured by label. Pruned clips are crosses."""
        from sklearn.manifold import TSNE

        vectors, ax = self._run.embeddings(seed), get_or_create_axes(ax)
        indices = np.sort(np.random.default_rng(0).permutation(len(vectors))[:_MAX_POINTS])
        tsne = TSNE(perplexity=min(30, (len(indices) - 1) / 3), init="random", max_iter=500, random_state=0)
        x, y = tsne.fit_transform(FeatureNormaliser.fit(vectors).transform(vectors[indices])).T
        labels, pruned_mask = self._run.stored_trial.labels[indices], np.isin(indices, self._run.pruned(seed).index)
        colours = _get_class_colours(len(self._run.classes))
        for label, name in enumerate(self._run.classes):
            mask = (labels == label) & ~pruned_mask
            ax.scatter(x[mask], y[mask], s=12, color=colours[label], label=escape_label(name))
        ax.scatter(x[pruned_mask], y[pruned_mask], s=30, c=colours[labels[pruned_mask]], marker="x")
        if len(colours) <= _MAX_NAMED_CLASSES:
            ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), ncols=math.ceil(len(colours) / 20))
        ax.set(xticks=[], yticks=[])
        return ax

    def clip(self, audio: str | os.PathLike[str], seeds: Seeds = None, ax: Axes | None = None) -> Axes:
        """Plots the spectrogram of the file `audio`, with the probabilities of its top classes over time."""
        timeline, ax = self._run.timeline(audio, seeds), get_or_create_axes(ax)
        frame_count, band_count = timeline.log_mel.shape
        column_starts = np.arange(0, frame_count, math.ceil(frame_count / _MAX_IMAGE_COLUMNS))
        image = np.maximum.reduceat(timeline.log_mel, column_starts).T
        extent: Any = (0, frame_count * timeline.frame_s, 0, band_count)
        ax.imshow(image, "gray_r", origin="lower", aspect="auto", extent=extent, vmin=image.max() - 8, alpha=0.8)
        ax.set(xlabel="Time, s", ylabel="Mel band")
        probability_ax, centres_s = ax.twinx(), (timeline.start_s + timeline.end_s) / 2
        for label in np.argsort(-timeline.probabilities.max(0))[:_MAX_TIMELINE_CLASSES]:
            name = escape_label(self._run.classes[label])
            probability_ax.plot(centres_s, timeline.probabilities[:, label], ".-", linewidth=2, label=name)
        probability_ax.set(ylim=(-0.02, 1.02), ylabel="Probability")
        probability_ax.legend(fontsize="small")
        return ax

    def trials(self, ax: Axes | None = None) -> Axes:
        """Plots each trial's accuracy with its 95% interval and its seeds, and the published figure if it applies."""
        trials, ax = self._run.results_json["trials"], get_or_create_axes(ax)
        for row, trial in enumerate(trials):
            accuracy = trial["accuracy"]
            ax.errorbar(accuracy["mean"], row, xerr=accuracy["ci95"], fmt="o", color="C0", capsize=3)
            ax.plot(accuracy["per_seed"], [row] * len(accuracy["per_seed"]), "|", color="grey")
            if paper := trial["paper"]:
                ax.errorbar(paper["mean"], row + 0.25, xerr=paper["ci95"], fmt="s", color="C1", capsize=3)
        ax.set_yticks(range(len(trials)), [trial["name"] for trial in trials], fontsize="small")
        legend = " (squares: the paper's)" if any(trial["paper"] for trial in trials) else ""
        ax.set(xlabel=f"Accuracy, %{legend}", ylim=(max(len(trials), 1) - 0.5, -0.5))
        return ax


def _get_class_colours(class_count: int) -> np.ndarray:
    return matplotlib.colormaps["tab10" if class_count <= 10 else "tab20"](np.arange(class_count) % 20)

"""The tables and plots of an open-set run. Plots draw on the given axes, and do not use pyplot's global state.

Matplotlib, SciPy and the detectors are not imported with this module, so that loading a run is fast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from noisy_sed.io import files, tables
from noisy_sed.metrics import det_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from noisy_sed.openset.protocol import DetectionScores

FALSE_ALARM_RATES = np.concatenate([np.arange(1, 20) / 400, np.arange(5, 100) / 100])
DET_COLUMNS = ("set", "detector", "false_alarms", "misses")
_TICKS_PERCENT = np.array([0.5, 1, 2, 5, 10, 20, 40, 60, 80, 95])


def describe_prevalence(results: Mapping[str, Any]) -> str:
    """Returns one sentence on the out-of-set fraction in `results`, the content of `results.json`."""
    prevalence = results["share"]
    text = f"Out-of-set fraction of dev: {prevalence['used']:.1%} ({prevalence['selected']:,} vectors), "
    if not prevalence["estimated"]:
        return f"{text}as configured."
    if prevalence["used"]:
        return f"{text}estimated, with a standard error of {prevalence['standard_error']:.1%}."
    return f"{text}since the estimate of {prevalence['estimate']:.1%} is not significant. Nothing will be rejected."


def build_table_rows(results: Mapping[str, Any], plus_minus: str) -> list[dict[str, str]]:
    """Returns formatted cells for each system of `results`, without empty columns. `plus_minus` precedes intervals."""
    columns = {
        "Protocol EER, %": {
            name: f"{rate['mean']:.1f}" + ("" if rate["ci95"] is None else f" {plus_minus} {rate['ci95']:4.1f}")
            for name, rate in results["protocol_eer"].items()
        },
        "Dev EER, %": {name: f"{rate:.1f}" for name, rate in results["eer"].items()},
        "Test cost": {name: f"{cost:.1f}" for name, cost in results["cost"].items()},
    }
    return [
        {"System": name} | {title: cells.get(name, "") for title, cells in columns.items() if cells}
        for name in dict.fromkeys([*results["cost"], *results["eer"], *results["protocol_eer"]])
    ]


def format_summary(results: Mapping[str, Any]) -> str:
    """Returns `results` as plain text for a terminal."""
    lines = [f"Data: {results['data']}.", describe_prevalence(results)]
    if rows := build_table_rows(results, "+/-"):
        lines += ["", tables.format_table(rows), ""]
    return "\n".join([*lines, *(f"Note: {note}" for note in results["notes"])])


def compute_mean_det_curves(partition_scores: Sequence[DetectionScores]) -> dict[str, np.ndarray]:
    """Returns each detector's miss rates at `FALSE_ALARM_RATES`, averaged over `partition_scores`."""

    def compute_miss_rates(name: str, scores: DetectionScores) -> np.ndarray:
        return np.interp(FALSE_ALARM_RATES, *det_curve(scores.outlier_scores[name], scores.is_out_of_set))

    return {
        name: np.mean([compute_miss_rates(name, scores) for scores in partition_scores], axis=0)
        for name in partition_scores[0].outlier_scores
    }


def plot_det_curves(axes: Axes, curves: Mapping[str, np.ndarray]) -> None:
    """Draws `curves`, miss rates at `FALSE_ALARM_RATES` by name, on probit `axes`. The first is emphasised."""
    from scipy.special import ndtri

    ticks, tick_labels = ndtri(_TICKS_PERCENT / 100), [f"{tick:g}" for tick in _TICKS_PERCENT]
    for index, (name, miss_rates) in enumerate(curves.items()):
        style: dict[str, Any] = (
            {"color": "black", "linewidth": 2.2} if index == 0 else {"linestyle": "--" if "+" in name else "-"}
        )
        axes.plot(ndtri(FALSE_ALARM_RATES), ndtri(np.clip(miss_rates, 1e-4, 1 - 1e-4)), label=name, **style)
    axes.plot(ticks, ticks, ":", color="grey", linewidth=1)
    axes.set_xticks(ticks, tick_labels)
    axes.set_yticks(ticks, tick_labels)
    axes.set(xlim=ticks[[0, -1]], ylim=ticks[[0, -1]], xlabel="In-set rejected, %", ylabel="Out-of-set missed, %")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="lower left")


def write_figure(path: Path, partition_scores: Sequence[DetectionScores], title: str) -> None:
    """Writes to `path` the DET curves of `partition_scores`, beside a histogram of the first detector's scores."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5), layout="constrained")
    det_axes, histogram_axes = figure.subplots(1, 2)
    plot_det_curves(det_axes, compute_mean_det_curves(partition_scores))
    _plot_histogram(histogram_axes, partition_scores)
    figure.suptitle(title, parse_math=False)
    with files.write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def _plot_histogram(axes: Axes, partition_scores: Sequence[DetectionScores]) -> None:
    name = next(iter(partition_scores[0].outlier_scores))
    values = np.concatenate([scores.outlier_scores[name] for scores in partition_scores])
    is_out_of_set = np.concatenate([scores.is_out_of_set for scores in partition_scores])
    low, high = values.min(), values.max()
    bins = np.linspace(low, max(high, low + 1e-6 * max(1, abs(low))), 41).tolist()
    for mask, label in ((~is_out_of_set, "in-set"), (is_out_of_set, "out-of-set")):
        axes.hist(values[mask], bins, density=True, alpha=0.6, label=f"{label} ({mask.sum():,})")
    axes.set(xlabel=f"{name} score (higher is more anomalous)", ylabel="Density")
    axes.legend()

"""The `report` command: one self-contained HTML page."""

import functools
import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from noisy_sed.analysis import excerpts, templates
from noisy_sed.analysis.audit import Audit
from noisy_sed.analysis.openset_run import OpenSetRun
from noisy_sed.analysis.run import Run
from noisy_sed.concurrency import map_concurrently
from noisy_sed.io import files, overwrite

# These bound the size of the page, for any data set.
_MAX_CLIPS, _MAX_CLASSES, _MAX_DUPLICATES, _MAX_CURVES = 60, 500, 100, 8
_SIGNATURE = re.compile(rb'(?s).{0,500}<meta name="generator" content="noisy_sed">')


def write_report(run: Run | OpenSetRun, output_path: Path | None) -> Path:
    """Writes the report of `run` to `output_path`, by default `report.html` in the run, and returns that path."""
    output_path = output_path or run.path / "report.html"
    overwrite.check_output_is_replaceable(output_path, _SIGNATURE)
    context = _build_training_context(run) if isinstance(run, Run) else _build_openset_context(run)
    files.write_bytes(output_path, templates.render_template("report.html", **context).encode())
    return output_path


def _render_figure(title: str, draw: Callable[..., object], *arguments: Any, height: float = 4.0) -> dict[str, str]:
    figure, content = Figure(figsize=(6.2, height), layout="compressed"), io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables show the names that the font cannot
        draw(*arguments, ax=figure.subplots())
        figure.savefig(content, format="png", dpi=130)
    return {"title": title, "data_uri": excerpts.encode_data_uri("image/png", content)}


def _build_openset_context(run: OpenSetRun) -> dict[str, Any]:
    titles = {"dev": "DET curves on dev", "protocol": "DET curves of the detection protocol"}
    figures = [_render_figure(titles[name], run.plot_det, name, height=5.5) for name in run.det["set"].unique()]
    return run.build_summary_context() | {"figures": figures}


def _build_training_context(run: Run) -> dict[str, Any]:
    context, plot, figures = run.build_summary_context(), run.plot, []
    if (trial_count := len(context["rows"])) > 1:
        figures.append(_render_figure("Trials", plot.trials, height=min(max(4, 0.2 * trial_count), 30)))
    if len(run.history):
        trials = list(dict.fromkeys([run.trial_name, *run.trials]))[:_MAX_CURVES]
        figures.append(_render_figure("Validation accuracy", plot.curves, "validation_accuracy", trials))
        figures.append(_render_figure("Training loss", plot.curves, "train_loss", trials))
    if not (run.trials and run.stored_trial.directory.list_finished_seeds()):
        return context | {"figures": figures, "unfinished": True}
    figures.append(_render_figure("Confusion", plot.confusion, height=5.2))
    figures.append(_render_figure("Losses of the first seed", plot.losses))
    return context | {"figures": figures, "audit": _build_audit_context(Audit(run.stored_trial))}


def _build_audit_context(audit: Audit) -> dict[str, Any]:
    clips, verified_mask, table = audit.trial.clips, audit.trial.verified_mask, audit.create_table()
    suspects = table[~verified_mask[table.index]].head(_MAX_CLIPS)
    # Cached, since many suspect clips may be ranges of one recording.
    hash_file = None if audit.trial.record.dimensions else functools.cache(files.hash_file)
    errors: dict[int, str] = {}
    clip_excerpts = dict(
        map_concurrently(lambda index: excerpts.create_excerpt(clips[index], hash_file), list(suspects.index), errors)
    )
    suspect_rows = suspects[["suggested_label", "kind", "score", "duplicate_of"]].to_dict("index")
    rates = audit.noise_rates.sort_values("noise_rate", ascending=False).head(_MAX_CLASSES)
    duplicates = audit.duplicates.head(_MAX_DUPLICATES)[["set", "path", "label", "split"]]
    return {
        "clip_count": len(audit.clip_indices),
        "verified_count": audit.verified_count,
        "class_count": len(audit.noise_rates),
        "noise_fraction": audit.error_probabilities.mean(),
        "rates": rates.reset_index().to_dict("records"),
        "suspects": [
            clips[index]._asdict() | row | {"excerpt": clip_excerpts.get(index)} for index, row in suspect_rows.items()
        ],
        "excerpt_errors": list(errors.values()),
        "excerpt_s": excerpts.EXCERPT_S,
        "duplicate_set_count": audit.duplicates["set"].nunique(),
        "duplicates": duplicates.rename(columns=str.capitalize).to_dict("records"),
    }

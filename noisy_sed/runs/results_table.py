"""`results.json` as a table: for the terminal, Markdown, CSV and LaTeX."""

import re
from pathlib import Path
from typing import Any

from noisy_sed.io import files, tables
from noisy_sed.runs.results import Results


def list_result_rows(results: Results) -> list[dict[str, Any]]:
    """Returns one flat row of numbers for each trial of `results`."""
    rows = []
    for trial in results["trials"]:
        row = {"trial": trial["name"], "data": trial["data"], "split": trial["split"], "seeds": len(trial["seeds"])}
        for name in ("accuracy", "difference", "macro_recall", "validation_accuracy", "paper"):
            row |= {name: (trial[name] or {}).get("mean"), f"{name}_ci95": (trial[name] or {}).get("ci95")}
        extras = {"ensemble": trial["accuracy"]["ensemble"], "failed_seeds": len(trial["failed_seeds"])}
        rows.append(row | extras | {"best": trial["name"] == results["best"]})
    return rows


def format_result_cells(results: Results) -> list[dict[str, str]]:
    """Returns one row of formatted cells for each trial of `results`, without empty columns."""
    trials = results["trials"]
    splits = {trial["split"] for trial in trials}
    rows = [
        {
            "Trial": trial["name"],
            "Seeds": str(len(trial["seeds"]))
            + (f" ({len(trial['failed_seeds'])} failed)" if trial["failed_seeds"] else ""),
            "Split": trial["split"] if len(splits) > 1 else "",
            "Accuracy": _format_interval(trial["accuracy"]),
            "Over clips": format_clip_interval(trial["accuracy"]),
            "Difference": _format_interval(trial["difference"], "+"),
            "Ensemble": f"{trial['accuracy']['ensemble']:.1f}" if len(trial["seeds"]) > 1 else "",
            "Validation": f"{trial['validation_accuracy']['mean']:.1f}" if splits != {"validation"} else "",
            "Paper": _format_interval(trial["paper"]),
        }
        for trial in trials
    ]
    return [{name: cell for name, cell in row.items() if any(other[name] for other in rows)} for row in rows]


def list_result_notes(results: Results) -> list[str]:
    """Returns the lines that explain the table of `results`."""
    trials = results["trials"]
    splits = " or ".join(sorted({trial["split"] for trial in trials}))
    lines = [
        f"Clip-level {splits} accuracy in percent, with 95% intervals over seeds and clips. Data: {results['data']}."
    ]
    if "validation" in splits:
        lines.append("Validation labels may be wrong.")
    if len({trial["clips_digest"] for trial in trials}) == 1 and (line := describe_cross_validation(trials[0])):
        lines.append(line)
    if any(trial["difference"] for trial in trials):
        lines.append(f"Differences are from {trials[0]['name']}, paired by seed.")
    if results["best"] and len(trials) > 1:
        lines.append(f"Best on validation: {results['best']}.")
    lines += [f"Skipped {name}: {reason}" for name, reason in results["skipped"].items()]
    if results["unfinished"]:
        lines.append(f"Trials without a finished seed: {', '.join(results['unfinished'])}.")
    return lines


def format_clip_interval(metric: dict[str, Any]) -> str:
    """Returns the bounds of the `clip_interval` of `metric`."""
    return "{:.1f} to {:.1f}".format(*metric["clip_interval"])


def describe_cross_validation(trial: dict[str, Any]) -> str | None:
    """Returns the line that reports the out-of-fold accuracy of `trial`, if it has one and no test split."""
    if trial["split"] == "test" or not (result := trial["cross_validation"]):
        return None
    return (
        f"Cross-validated accuracy of a kernel classifier, without the network: {result['accuracy']:.1f}% on "
        f"{result['clips']:,} clips (95% interval {format_clip_interval(result)})."
    )


def format_results(results: Results) -> str:
    """Returns the table of `results` and its notes, for a terminal."""
    return "\n".join([tables.format_table(format_result_cells(results)), "", *list_result_notes(results)])


def write_result_tables(run_directory: Path, results: Results) -> None:
    """Writes `results` to results.csv, results.md and results.tex in `run_directory`."""
    rows = list_result_rows(results)
    tables.write_rows(run_directory / "results.csv", list(rows[0]), (list(row.values()) for row in rows))
    lines = [" ".join(line.split()) for line in list_result_notes(results)]
    escaped_lines = (re.sub(r"([\\`*<>\[\]&|~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", line) for line in lines)
    files.write_text(
        run_directory / "results.md",
        "\n".join([tables.format_table(format_result_cells(results), "github"), "", *escaped_lines, ""]),
    )
    latex = tables.format_table(format_result_cells(results), "latex_booktabs").replace("±", r"$\pm$")
    files.write_text(run_directory / "results.tex", "".join(f"% {line}\n" for line in lines) + latex + "\n")


def _format_interval(value: dict[str, Any] | None, sign: str = "") -> str:
    if not value:
        return ""
    return f"{value['mean']:{sign}.1f}" + ("" if value["ci95"] is None else f" ± {value['ci95']:.1f}")

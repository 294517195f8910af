"""Loads the run directory of the `openset` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from noisy_sed import openset
from noisy_sed.analysis import templates
from noisy_sed.errors import InputError
from noisy_sed.identification import reporting
from noisy_sed.io import files, tables
from noisy_sed.runs import metadata

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SYSTEM_DESCRIPTIONS = {
    "selected": "This run's system",
    "nist_baseline": "NIST's baseline, which never rejects",
    "closed_set": "No out-of-set class",
    "random": "Random dev vectors as out-of-set",
    "all_train": "All of train as out-of-set",
    "all_dev": "All of dev as out-of-set",
    "train_and_dev": "Train and dev as out-of-set",
}


class OpenSetRun:
    """The finished `openset` run in the directory `path`.

    Attributes:
      record: The content of `config.json`.
      results_json: The content of `results.json`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.record = path, metadata.read_metadata(path, "openset")
        if not (path / "results.json").exists():
            raise InputError(f"{path} has not finished: it has no results.json. Run the openset command again.")
        self.results_json: dict[str, Any] = files.read_json(path / "results.json")

    @property
    def results(self) -> pd.DataFrame:
        """One row per detector or system, with a column for each metric that the run measured."""
        results = self.results_json
        protocol_columns = {
            column: {name: rate[key] for name, rate in results["protocol_eer"].items()}
            for column, key in (("protocol_eer", "mean"), ("protocol_eer_ci95", "ci95"))
        }
        table = pd.DataFrame({"cost": results["cost"], "eer": results["eer"], **protocol_columns}, dtype=float)
        return table.dropna(axis=1, how="all").rename_axis("system")

    @property
    def system(self) -> Any:
        """The fitted `OpenSetSystem`. A custom detector must be registered first."""
        return openset.load(self.path)

    @property
    def dev_scores(self) -> pd.DataFrame:
        """The `id`, outlier `score` and `selected` flag of each dev vector."""
        table = self._read_table("dev_scores.csv", "id")
        return table.assign(score=table.score.astype(float), selected=table.selected == "true")

    @property
    def det(self) -> pd.DataFrame:
        """The points of every DET curve. It has no rows if no detection was measured."""
        if "det.csv" not in self.results_json["files"]:
            return pd.DataFrame(columns=list(reporting.DET_COLUMNS))
        return self._read_table("det.csv", "detector").astype({"false_alarms": float, "misses": float})

    def plot_det(self, which: str = "dev", ax: Axes | None = None) -> Axes:
        """Draws the DET curves of `which`, "dev" or "protocol", on `ax` or on new axes, and returns the axes."""
        from noisy_sed.analysis.plots import get_or_create_axes

        points = self.det.loc[lambda table: table["set"] == which]
        if points.empty:
            raise InputError(f"{self.path} has no DET curves for which={which!r}.")
        curves = {name: rows.misses.to_numpy() for name, rows in points.groupby("detector", sort=False)}
        reporting.plot_det_curves(ax := get_or_create_axes(ax), curves)
        return ax

    def build_summary_context(self) -> dict[str, Any]:
        """Returns the `title`, `lines`, `rows` and `notes` of the summary and report templates."""
        results = self.results_json
        lines = [
            f"Trained on {results['data']}, with the detector {results['detector']}.",
            reporting.describe_prevalence(results),
        ]
        rows = reporting.build_table_rows(results, "±")
        for row in rows:
            if description := _SYSTEM_DESCRIPTIONS.get(row["System"]):
                row["System"] = f"{description} ({row['System']})"
        notes = [*self._build_legend(), *results["notes"]]
        return {"title": self.path.name, "lines": lines, "rows": rows, "notes": notes}

    def _build_legend(self) -> list[str]:
        results = self.results_json
        if not (results["cost"] or results["eer"] or results["protocol_eer"]):
            return ["Nothing was measured. Set data.dev_key or data.test_key, or protocol.repeats above 0."]
        legend = ["Lower is better."]
        if protocol_rate := next(iter(results["protocol_eer"].values()), None):
            count = len(protocol_rate["per_partition"])
            interval = f" It is the mean of {count} partitions, ± its 95% interval." if count > 1 else ""
            legend.append(f"The protocol's equal error rate (EER) is on classes held out of train.{interval}")
        if results["cost"]:
            prior = self.record["config"]["cost"]["prior"]
            legend.append(f"The cost is an error rate in percent, in which out-of-set errors have weight {prior:g}.")
        return legend

    def _read_table(self, file_name: str, required_column: str) -> pd.DataFrame:
        return pd.DataFrame([row for _, row in tables.read_records(self.path / file_name, [required_column])])

    def __repr__(self) -> str:
        lines = self.build_summary_context()["lines"]
        return "\n".join([f"Open-set run {self.path}", *lines, self.results.round(1).to_string()])

    def _repr_html_(self) -> str:
        return templates.render_template("summary.html", **self.build_summary_context())

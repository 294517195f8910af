"""Trains the runs that --workdir lacks, prints their tables, and plots accuracy by noise rate.

python -m benchmarks.robust path/to/esc10_noisy --workdir=runs/robust
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import noisy_sed
from benchmarks.harness import run_command
from benchmarks.ood_detection import evaluate_detectors
from benchmarks.robust.evaluation import evaluate_accuracy, evaluate_cleanlab, evaluate_detection
from benchmarks.robust.experiments import (
    FOLDS,
    NOISE_CURVE_CONFIGS,
    NOISE_PERCENTS,
    TUNING_FOLDS,
    Experiment,
    generate_experiments,
    select_rare_class,
    write_inputs,
)
from noisy_sed import process


def _collect_metrics(experiments: list[Experiment], evaluate: Callable[[Experiment], dict[str, float]]) -> pd.DataFrame:
    metrics = {(experiment.table, experiment.row, experiment.fold): evaluate(experiment) for experiment in experiments}
    return pd.DataFrame(metrics).T.rename_axis(["table", "row", "fold"])


def _print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n\n{table.to_markdown(floatfmt='.3f')}", flush=True)


def _report_main_results(experiments: list[Experiment], data_directory: Path, output_directory: Path) -> None:
    input_directory = output_directory / "inputs"

    def evaluate(experiment: Experiment) -> dict[str, float]:
        uses_embeddings = "data.embeddings" in experiment.overrides
        ood_path = input_directory / "unseen.npy" if uses_embeddings else data_directory / "unseen.csv"
        ground_truth_path = data_directory / f"fold{experiment.fold}_truth.csv"
        run_directory = experiment.get_run_directory(output_directory)
        return evaluate_accuracy(run_directory) | evaluate_detection(run_directory, ground_truth_path, ood_path)

    table = _collect_metrics(experiments, evaluate).droplevel("table")
    reference = {("cleanlab_whisper", fold): evaluate_cleanlab(data_directory, fold, input_directory) for fold in FOLDS}
    table = pd.concat([table, pd.DataFrame(reference).T]).rename_axis(["row", "fold"])
    held_out_mask = ~table.index.isin(TUNING_FOLDS, "fold")
    _print_table("All five folds", table.groupby("row", sort=False).mean())
    _print_table("Folds 3 to 5", table[held_out_mask].groupby("row", sort=False).mean())
    _print_table("Accuracy by fold", table.Accuracy.unstack())
    runs = [noisy_sed.load(entry.get_run_directory(output_directory)) for entry in experiments if entry.row == "robust"]
    if tables := [pd.DataFrame(evaluate_detectors(run, data_directory / "unseen.csv")).T for run in runs]:
        _print_table("Detectors of robust", pd.concat(tables).groupby(level=0, sort=False).mean())


def _report_ablation(experiments: list[Experiment], _: Path, output_directory: Path) -> None:
    def evaluate(experiment: Experiment) -> dict[str, float]:
        return evaluate_accuracy(experiment.get_run_directory(output_directory))

    table = _collect_metrics(experiments, evaluate).drop(columns="One seed")
    _print_table("Ablation, folds 1 and 2", table.groupby("row", sort=False).mean())


def _report_rare_class(experiments: list[Experiment], _: Path, output_directory: Path) -> None:
    def evaluate(experiment: Experiment) -> dict[str, float]:
        run = noisy_sed.load(experiment.get_run_directory(output_directory))
        (trial,), rare_class = run.results_json["trials"], select_rare_class(run.classes, experiment.fold)
        recall = trial["per_class_recall"][rare_class]["ensemble"]
        return {"Rare-class recall": recall, "Accuracy": trial["accuracy"]["ensemble"]}

    _print_table("One class subsampled to 10%", _collect_metrics(experiments, evaluate).droplevel("table").sort_index())


def _report_noise_curves(experiments: list[Experiment], _: Path, output_directory: Path) -> None:
    def evaluate(experiment: Experiment) -> dict[str, float]:
        metrics = evaluate_accuracy(run_directory := experiment.get_run_directory(output_directory))
        if (experiment.table, experiment.row) == ("noise_0", "robust"):
            metrics["Flagged, %"] = 100 * (noisy_sed.load(run_directory).audit().kind != "ok").mean()
        return metrics

    table = _collect_metrics(experiments, evaluate)
    _print_table("Clean labels", table.loc["noise_0"].groupby("row").mean())
    _print_table("Accuracy by noise rate", table.Accuracy.groupby(["row", "table"]).mean().unstack())
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for config_name, colour in reversed([*zip(NOISE_CURVE_CONFIGS, ("C7", "C1", "C0"), strict=True)]):
        fold_accuracies = table.Accuracy.xs(config_name, level="row").unstack()
        ax.plot(NOISE_PERCENTS, fold_accuracies.mean(axis=1), "o-", color=colour, label=config_name)
        ax.plot(NOISE_PERCENTS, fold_accuracies, "_", color=colour, alpha=0.6)
    ax.set(xlabel="Training label noise, %", ylabel="Test accuracy, %", xticks=NOISE_PERCENTS)
    ax.set_title("ESC-10 with injected noise: two folds, and their mean", fontsize="medium")
    ax.legend()
    ax.grid(alpha=0.3)
    figure.savefig(output_directory / "noise.png", dpi=120)


_REPORTS: dict[str, Callable[[list[Experiment], Path, Path], None]] = {
    "main": _report_main_results,
    "ablation": _report_ablation,
    "rare": _report_rare_class,
    "noise": _report_noise_curves,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robust", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data set")
    parser.add_argument("--workdir", type=Path, required=True, help="the directory of the runs")
    parser.add_argument("--only", nargs="+", choices=list(_REPORTS), default=list(_REPORTS), help="the tables to print")
    parser.add_argument("--rows", nargs="+", help="such as robust or dense_lq_prune; by default all")
    args = parser.parse_args()
    process.configure_environment()
    write_inputs(args.data, input_directory := args.workdir / "inputs")
    all_experiments = [
        experiment
        for experiment in generate_experiments(args.data, input_directory)
        if not args.rows or experiment.row in args.rows
    ]
    for name in args.only:
        experiments = [experiment for experiment in all_experiments if experiment.table.startswith(name)]
        for experiment in experiments:
            run_command(*experiment.format_flags(args.workdir))
        _REPORTS[name](experiments, args.data, args.workdir)


if __name__ == "__main__":
    main()

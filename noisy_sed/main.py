"""The command line: flags and dispatch. Each command imports what it needs, so that --help is fast."""

from __future__ import annotations

import argparse
import itertools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noisy_sed import process
from noisy_sed.errors import InputError, Interrupted, NoisySedError
from noisy_sed.io import files

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from noisy_sed.analysis.run import Run
    from noisy_sed.config.sweeps import Trial

logger = logging.getLogger("noisy_sed.main")  # __name__ is "__main__" under python -m

Command = Callable[[argparse.Namespace], None]

_OVERRIDE_PREFIX = "--config."
_COLUMNS_PREFIX, _AUDIO_DIRECTORY_KEY = "data.columns.", "data.audio_directory"  # `predict` takes these too
_BOOLEAN_FLAGS = ("--distributed", "--apply")


def _resolve_run_directory(args: argparse.Namespace) -> Path:
    from noisy_sed.runs import metadata

    return files.resolve_path(args.workdir) if args.workdir else metadata.generate_run_path(args.config.stem)


def _load_trials(args: argparse.Namespace) -> tuple[ConfigDict, list[Trial]]:
    from noisy_sed.config import loading, sweeps, train

    config_file = loading.ConfigFile(args.config)
    config, sweep = config_file.load_config(train.create_schema, args.overrides), config_file.load_sweep()
    trials = sweeps.expand_sweep(config, sweep, fixed_keys=tuple(args.overrides))
    for key in args.overrides:
        if any(key in row for row in sweep or ()):
            logger.warning(f"--config.{key} replaces the sweep's values in every trial.")
    return config, trials


def _register_components(args: argparse.Namespace) -> None:
    if args.components:
        from noisy_sed.config.loading import ConfigFile

        ConfigFile(args.components)


def _open_run(args: argparse.Namespace) -> Run:
    from noisy_sed.analysis.run import Run

    run = Run(args.run, trial=args.trial)
    if not args.trial and len(run.trials) > 1:
        logger.info(f"Using the trial {run.trial_name}. --trial selects another.")
    return run


def _run_train(args: argparse.Namespace) -> None:
    config, trials = _load_trials(args)
    host_flags = args.coordinator, args.processes, args.process
    if len({value is None for value in host_flags}) > 1:
        raise InputError("--coordinator, --processes and --process must be given together.")
    if args.coordinator and not 0 <= args.process < args.processes:
        raise InputError(f"--process={args.process} must be at least 0, and below --processes={args.processes}.")
    if not args.workdir and (args.distributed or args.coordinator):
        raise InputError("A distributed run needs --workdir, the same on every host.")
    from noisy_sed.training import distributed, job

    run_directory = _resolve_run_directory(args)
    if args.distributed or args.coordinator:
        distributed.join_hosts(*host_flags)
    try:
        job.train_trials(config, trials, run_directory, args.trial, report_summary=print)
    except Interrupted as interrupt:
        interrupt.add_note(f"Progress is saved. To resume, run the same command with --workdir={run_directory}")
        raise


def _run_trials(args: argparse.Namespace) -> None:
    print(*(trial.name for trial in _load_trials(args)[1]), sep="\n")


def _run_prepare(args: argparse.Namespace) -> None:
    _, trials = _load_trials(args)
    from noisy_sed.training.prepare import prepare_datasets

    prepare_datasets(trials)


def _run_predict(args: argparse.Namespace) -> None:
    from noisy_sed.inference.prediction_table import PredictionOptions, predict_to_csv

    _register_components(args)
    flags = {name: getattr(args, name) for name in ("top_k", "window_s", "hop_s", "false_rejection", "detector")}
    columns = {key.removeprefix(_COLUMNS_PREFIX): name for key, name in args.overrides.items()}
    flags |= {"audio_directory": columns.pop(_AUDIO_DIRECTORY_KEY, None), "columns": columns}
    options = PredictionOptions(**{name: value for name, value in flags.items() if value is not None})
    predict_to_csv(_open_run(args).create_predictor(args.seeds, args.weights), args.audio, args.out, options)


def _run_audit(args: argparse.Namespace) -> None:
    from noisy_sed.analysis.audit_job import write_audit

    write_audit(_open_run(args).stored_trial, args.out, args.apply, args.seeds)


def _run_report(args: argparse.Namespace) -> None:
    from noisy_sed.analysis.report import write_report
    from noisy_sed.analysis.run import load

    print(f"Wrote {write_report(_open_run(args) if args.trial else load(args.run), args.out)}")


def _run_openset(args: argparse.Namespace) -> None:
    from noisy_sed.config import loading, openset

    config = loading.ConfigFile(args.config).load_config(openset.create_schema, args.overrides)
    from noisy_sed.identification.job import run_openset

    run_openset(config, _resolve_run_directory(args))


def _run_label(args: argparse.Namespace) -> None:
    from noisy_sed.identification.job import label_to_csv

    _register_components(args)
    columns = {
        key: value for key in ("id", "label", "dimensions", "ignored") if (value := getattr(args, key)) is not None
    }
    label_to_csv(files.expand_local_path(args.run), args.vectors, args.out, columns)


def _parse_seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers such as 0,1, got {text!r}") from None


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_local_path(text: str) -> Path:
    if files.is_url(text):
        raise argparse.ArgumentTypeError(f"expected a local path, got {text}")
    return files.expand_local_path(text)


def _parse_file_path(text: str) -> Path:
    if text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"expected a file, but {text} names a directory")
    return _parse_local_path(text)


def _add_config_commands(subparsers: Any) -> None:
    def add_command(name: str, command: Command, purpose: str) -> argparse.ArgumentParser:
        epilog = "Set any key with --config.KEY=VALUE."
        parser = subparsers.add_parser(name, help=purpose, allow_abbrev=False, epilog=epilog)
        parser.add_argument("--config", type=files.expand_local_path, required=True, help="such as configs/NAME.py")
        parser.set_defaults(command=command)
        return parser

    train = add_command("train", _run_train, "train a sound classifier and score it")
    add_command("prepare", _run_prepare, "download the data and extract its features")
    add_command("trials", _run_trials, "list the trials of a sweep")
    openset = add_command("openset", _run_openset, "open-set identification on vectors")
    for parser in (train, openset):
        parser.add_argument("--workdir", help="the run directory to create or resume; by default a new one under runs/")
    train.add_argument("--trial", help="run only the sweep's trial with this name, or this index from 0")
    hosts = train.add_argument_group("several hosts, which all run the same command")
    hosts.add_argument("--distributed", action="store_true", help="join the hosts that Cloud TPU, GKE or Slurm names")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or join explicitly, at the first host's address")
    hosts.add_argument("--processes", type=int, metavar="N", help="with --coordinator: the number of processes")
    hosts.add_argument("--process", type=int, metavar="I", help="with --coordinator: this one's index, from 0")


def _add_run_commands(subparsers: Any) -> None:
    def add_command(name: str, command: Command, purpose: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=purpose, allow_abbrev=False)
        parser.add_argument("run", help="the run directory")
        parser.set_defaults(command=command)
        return parser

    predict = add_command("predict", _run_predict, "label audio with a trained run")
    predict.add_argument("audio", nargs="+", help="files, directories or manifests; .npy or .npz for embeddings")
    predict.add_argument("--top-k", type=int, metavar="K", help="give the K most probable classes")
    predict.add_argument("--window-s", type=float, metavar="SECONDS", help="one row per window of this length")
    predict.add_argument("--hop-s", type=float, metavar="SECONDS", help="between windows; by default their length")
    predict.add_argument(
        "--false-rejection", type=float, metavar="FRACTION", help="of known sounds to call unknown; by default 0.05"
    )
    predict.add_argument("--detector", metavar="NAME", help="of unknown sounds, such as kse; by default class_support")
    predict.add_argument("--weights", choices=("last", "best"), default="last", help="best is best on validation")
    audit = add_command("audit", _run_audit, "rank a run's labels by error probability, and write a cleaned manifest")
    audit.add_argument("--out", type=_parse_local_path, required=True, help="the output directory")
    audit.add_argument("--apply", action="store_true", help="apply the decisions in audit.csv to cleaned.csv")
    report = add_command("report", _run_report, "write a run's results, curves and suspect clips as one HTML page")
    report.add_argument("--out", type=_parse_file_path, help="by default report.html in the run directory")
    label = add_command("label", _run_label, "label vectors with an openset run")
    label.add_argument("vectors", nargs="+", help="vector files")
    columns = label.add_argument_group("columns of a table, by default the run's data.columns")
    for flag, key in (("--id-column", "id"), ("--label-column", "label")):
        columns.add_argument(flag, dest=key, metavar="NAME", help=f"the column of {key}s")
    for flag, key, role in (
        ("--dimension-columns", "dimensions", "the vector"),
        ("--ignored-columns", "ignored", "metadata"),
    ):
        columns.add_argument(flag, dest=key, type=_parse_names, metavar="A,B*", help=f"the columns of {role}")
    for parser in (predict, label):
        parser.add_argument("--out", type=_parse_file_path, required=True, help="the CSV file to write")
        parser.add_argument(
            "--config", dest="components", metavar="FILE", help="a config file that registers the run's own components"
        )
    for parser in (predict, audit, report):
        parser.add_argument("--trial", help="of a sweep; by default the best on validation")
    for parser in (predict, audit):
        parser.add_argument("--seeds", type=_parse_seeds, metavar="0,1", help="by default all finished seeds")


def _extract_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE`, whose keys argparse cannot know, from the rest."""
    overrides, other_arguments, arguments = {}, [], iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE_PREFIX):
            other_arguments.append(argument)
            continue
        key, separator, text = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not separator and (text := next(arguments, "--")).startswith("--"):
            raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = text
    return overrides, other_arguments


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`. The result has the function `command`, and the config `overrides` as text by dotted key."""
    parser = argparse.ArgumentParser(
        prog="noisy-sed",
        description="Learn from audio with noisy labels. The default command is train.",
        epilog="Example: noisy-sed --config=configs/robust.py --config.data.source=my_directory",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_config_commands(subparsers)
    _add_run_commands(subparsers)
    overrides, arguments = _extract_overrides(argv)
    if arguments and arguments[0].startswith("-") and arguments[0] not in ("-h", "--help"):
        # The command may follow flags, but the value of a flag is not a command.
        for index, (previous, argument) in enumerate(itertools.pairwise(arguments), 1):
            is_value = previous.startswith("--") and "=" not in previous and previous not in _BOOLEAN_FLAGS
            if argument in subparsers.choices and not is_value:
                arguments.insert(0, arguments.pop(index))
                break
        else:
            arguments.insert(0, "train")
    args = parser.parse_args(arguments, argparse.Namespace(overrides=overrides))
    has_manifest_keys = all(key.startswith(_COLUMNS_PREFIX) or key == _AUDIO_DIRECTORY_KEY for key in overrides)
    if overrides and "config" not in args and not (args.command is _run_predict and has_manifest_keys):
        raise InputError("This command reads its settings from the run directory, so --config.KEY does not apply.")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's arguments, and returns its exit status."""
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        process.restart_with_environment()
        process.configure_environment()
        with process.log_to_stderr():
            args.command(args)
    except (NoisySedError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: out of memory. docs/performance.md lists what each command needs.", file=sys.stderr)
        return 1
    except Interrupted as interrupt:
        print("interrupted", *getattr(interrupt, "__notes__", ()), sep=". ", file=sys.stderr)
        return 128 + interrupt.signal_number
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

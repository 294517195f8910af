"""The `audit` command. It replaces only files that it generated, and preserves a reviewer's annotations."""

import logging
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from noisy_sed.analysis import annotations, cleaned_manifest, cleaning
from noisy_sed.analysis.audit import Audit
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import files, overwrite, tables
from noisy_sed.runs.stored_trial import Seeds, StoredTrial
from noisy_sed.settings import AUTO

logger = logging.getLogger(__name__)

# "written": digests of the generated files. "clips": the digest of their clips. "applied": decisions by that digest.
_STATE_FILE = ".audit.json"
_OUTPUT_FILES = ("audit.csv", "cleaned.csv", "cleaned.npz", "cleaned.npy", "noise.csv", "duplicates.csv")
_MAX_PRINTED_CLASSES = 20


def write_audit(trial: StoredTrial, output_directory: Path, apply: bool, seeds: Seeds = None) -> None:
    """Writes the audit's tables and the cleaned manifest, and prints a summary.

    Args:
      trial: The trial to audit.
      output_directory: May contain an earlier audit, whose annotations are kept.
      apply: Whether to apply the decisions in its `audit.csv`.
      seeds: The seeds whose embeddings are used; by default all finished ones.
    """
    audit_path, clips_digest = output_directory / "audit.csv", trial.record.clips
    state = _read_state(output_directory, trial)
    if apply and not audit_path.exists():
        raise InputError(f"--apply reads the decisions in {audit_path}, which does not exist. Run audit first.")
    reviewed = annotations.read_annotations(audit_path, trial.clips)
    if state.get("clips") == clips_digest:  # another run's audit may have other labels
        annotations.check_labels_unedited(audit_path, trial.clips, reviewed)
    decisions = {int(index): text for index, text in state["applied"].get(clips_digest, {}).items()}
    # Deleting a row does not revoke its decision. Emptying its cell does.
    unlisted_decisions = {index: text for index, text in decisions.items() if index not in reviewed.listed_rows}
    if apply:
        decisions = unlisted_decisions | annotations.parse_decisions(audit_path, reviewed, trial.classes)
        state["applied"][clips_digest] = decisions
    reviewed.cells.update({index: {"decision": text} for index, text in unlisted_decisions.items()})

    audit = Audit(trial, seeds)
    table, labels = audit.create_table(), cleaning.apply_decisions(audit, decisions)
    for column in reviewed.columns:
        table[column] = [reviewed.cells.get(index, {}).get(column, "") for index in table.index]
    contents = {
        "audit.csv": _encode_table(table),
        "noise.csv": _encode_table(audit.noise_rates.reset_index()),
        "duplicates.csv": _encode_table(audit.duplicates),
    }
    if not (manifest_error := cleaned_manifest.find_manifest_error(trial.clips)):
        contents |= cleaned_manifest.encode_cleaned_files(audit, labels, decisions, output_directory)
    _write_files(output_directory, contents, state | {"clips": clips_digest})

    print(*_describe_audit(audit, labels, decisions.keys(), output_directory, manifest_error), sep="\n")
    for message in _find_warnings(audit, output_directory):
        logger.warning(message)
    if not apply and any("decision" in reviewed.cells[index] for index in reviewed.cells.keys() - decisions):
        logger.warning("audit.csv has decisions that are not applied yet. Add --apply.")


def _read_state(output_directory: Path, trial: StoredTrial) -> dict[str, Any]:
    """Also checks that no output would replace an input or a modified file."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out={output_directory} is a file, but must be a directory.")
    state_path = output_directory / _STATE_FILE
    state = files.read_json(state_path) if state_path.exists() else {"written": [], "applied": {}}
    for name in _OUTPUT_FILES:
        overwrite.check_output_is_not_input(path := output_directory / name, trial.input_files)
        if name != "audit.csv" and _is_externally_modified(path, state):
            raise InputError(
                f"{path} was edited or is not an audit's output, and would be overwritten. Move it, or change --out."
            )
    return state


def _write_files(output_directory: Path, contents: dict[str, bytes], state: dict[str, Any]) -> None:
    if _is_externally_modified(audit_path := output_directory / "audit.csv", state):  # any cell may have been edited
        edited = audit_path.read_bytes()
        backup_path = output_directory / "edited" / f"audit_{overwrite.hash_content(edited)[:8]}.csv"
        files.write_bytes(backup_path, edited)
        logger.info(f"audit.csv is rewritten with your decisions and added columns. Your version is {backup_path}.")
    digests = sorted({*state["written"], *map(overwrite.hash_content, contents.values())})
    # First, so that after a kill every generated file is still recognised.
    files.write_json(output_directory / _STATE_FILE, state | {"written": digests})
    for name, content in contents.items():
        files.write_bytes(output_directory / name, content)


def _encode_table(table: pd.DataFrame) -> bytes:
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return tables.encode_rows(list(table.columns), rows, errors="backslashreplace")  # so that it is valid UTF-8


def _is_externally_modified(path: Path, state: dict[str, Any]) -> bool:
    return path.exists() and overwrite.hash_content(path.read_bytes()) not in state["written"]


def _describe_audit(
    audit: Audit,
    labels: cleaning.CleanedLabels,
    decided_indices: Collection[int],
    output_directory: Path,
    manifest_error: str,
) -> Iterator[str]:
    trial = audit.trial
    yield audit.noise_rates.sort_values("noise_rate", ascending=False).head(_MAX_PRINTED_CLASSES).to_string()
    verified = f"{audit.verified_count:,} are verified, and count as correct. " if audit.verified_count else ""
    yield (
        f"\nAn estimated {audit.error_probabilities.mean():.0%} of {len(audit.clip_indices):,} labels are wrong. "
        f"{verified}Data: {trial.record.data}"
    )
    yield (
        f"{output_directory / 'audit.csv'}: most suspect first. "
        "Enter keep, drop or a class under `decision`, and rerun with --apply."
    )
    if manifest_error:
        yield f"There is no cleaned.csv, since {manifest_error}"
    else:
        changed_count = sum(label not in (None, clip.label) for label, clip in zip(labels, trial.clips, strict=True))
        yield (
            f"{output_directory / 'cleaned.csv'}: {changed_count:,} relabelled and {labels.count(None):,} dropped. "
            f"Decisions applied: {len(decided_indices):,}."
        )
        flagged_indices = audit.clip_indices[audit.issues.issue_types != "ok"].tolist()
        if count := sum(trial.splits[i] == "validation" and i not in decided_indices for i in flagged_indices):
            yield f"Flagged validation clips, which only a decision changes: {count:,}."
        if trial.record.dimensions:
            yield f"{output_directory / 'cleaned.npz'}: the embeddings of its rows, by path."
        columns = trial.config.data.columns.items()
        if flags := [f"--config.data.columns.{role}={name}" for role, name in columns if name != AUTO]:
            yield f"It has the source's column names, so train on it with {shlex.join(flags)}"
    if scores := audit.score_against_injected_noise():
        yield "Against the injected noise: " + ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def _find_warnings(audit: Audit, output_directory: Path) -> Iterator[str]:
    if len(duplicates := audit.duplicates):
        leaked_sets = duplicates[duplicates.across_splits].groupby("set").head(2).groupby("set")
        pairs = [" = ".join(f"{row.path} ({row.split})" for row in rows.itertuples()) for _, rows in leaked_sets]
        yield (
            f"{duplicates['set'].nunique():,} sounds occur more than once, {len(pairs):,} of them across splits. "
            f"See {output_directory / 'duplicates.csv'}.{format_item_list(pairs)}"
        )
    audio_files = [] if audit.trial.record.dimensions else [clip.file for clip in audit.trial.clips if clip.file]
    if missing_files := [file for file in audio_files if not Path(file).exists()]:
        yield (
            f"{len(missing_files):,} files have moved since training, such as {missing_files[0]}, so cleaned.csv will "
            "not train. Run the training command with the new config.data.source, and then audit again."
        )
    if audit.issues.reliability < 1:
        yield (
            "the labels can hardly be predicted from the other clips: most are wrong, or the classes sound alike. "
            "The scores were scaled down, so use their order, and not the kinds or the estimated noise rate."
        )

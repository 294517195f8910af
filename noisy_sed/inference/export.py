"""Exports a finished seed's network as an Orbax checkpoint, for other tools."""

import shutil
import tempfile
from pathlib import Path

from noisy_sed.io import files
from noisy_sed.runs import checkpoints
from noisy_sed.runs.directory import SeedDirectory

_COMMIT_FILE = "commit_success.txt"  # Orbax's marker of a complete checkpoint
_STANDARDISATION_KEY = "standardisation"


def export_to_orbax(directory: SeedDirectory) -> None:
    """Writes the Flax variables of the seed in `directory`, with its `mean` and `std` as one more collection.

    It keeps a complete export. Call it on the first host, the only one on which Orbax writes NumPy arrays.
    """
    target = directory.orbax_directory
    if _is_complete(target) or not checkpoints.list_positions(directory):
        return
    import orbax.checkpoint as ocp

    variables, standardisation = checkpoints.read_final_checkpoint(directory).get_inference_state()
    options = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    with tempfile.TemporaryDirectory() as temporary_directory:  # so that a bucket needs no second client
        exported = Path(temporary_directory, "orbax")
        tree = {**variables, _STANDARDISATION_KEY: standardisation._asdict()}
        ocp.Checkpointer(handler, multiprocessing_options=options).save(exported, args=ocp.args.StandardSave(tree))
        files.delete_file(target / _COMMIT_FILE)
        if not files.is_remote(target):
            shutil.rmtree(target, ignore_errors=True)
        for path in exported.rglob("*"):
            if path.is_file() and path.name != _COMMIT_FILE:
                files.write_bytes(target / path.relative_to(exported).as_posix(), path.read_bytes())
    files.write_bytes(target / _COMMIT_FILE, b"")


def _is_complete(target: Path) -> bool:
    try:
        return (target / _COMMIT_FILE).exists() and _STANDARDISATION_KEY.encode() in (target / "_METADATA").read_bytes()
    except FileNotFoundError:
        return False

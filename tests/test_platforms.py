"""Windows and macOS, imitated on Linux by removing what they lack and by adding what they forbid."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from noisy_sed.config import sweeps, train_defaults
from noisy_sed.errors import InputError
from noisy_sed.io import files

MISSING_MODULES = ["array_record", "fcntl", "grp", "pwd", "resource", "termios"]
MISSING_ATTRIBUTES = {
    "os": """O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown fchown fdatasync fork getgid getloadavg getuid geteuid
        killpg lockf mkfifo nice posix_fadvise posix_fallocate pread preadv pwrite sched_getaffinity sendfile statvfs
        sync sysconf""",
    "mmap": "MADV_DONTNEED MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "signal": "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pthread_sigmask setitimer",
}
DRIVER = r"""
import glob, json, ntpath, os, sys, types, warnings
# These choose their code by the platform's name when they are imported.
import asyncio, filelock, platformdirs, shutil, subprocess, threadpoolctl

for module in [module for name, module in sys.modules.items() if name.startswith(("filelock.", "shutil"))]:
    module.os = types.SimpleNamespace(**vars(os))  # their Unix code stands in for their Windows code
modules, attributes, commands = json.loads(sys.argv[1])
sys.modules |= dict.fromkeys(modules)
for module_name, names in attributes.items():
    for name in names.split():
        vars(__import__(module_name)).pop(name, None)
os.process_cpu_count = os.cpu_count  # as os defines it without sched_getaffinity
warnings.filterwarnings("error", category=EncodingWarning, module="noisy_sed")


def check_windows_rules(event, arguments):
    if event == "os.symlink":
        raise PermissionError("A symbolic link needs a privilege.")
    if event in ("os.mkdir", "os.rename"):
        path = os.fspath(arguments[event == "os.rename"])
        assert not ntpath.isreserved(path), path
    if event in ("os.remove", "os.rename"):  # a memory map holds a descriptor too
        paths = {os.path.abspath(path) for path in arguments[: 1 + (event == "os.rename")] if "lock" not in str(path)}
        for descriptor_path in glob.glob("/proc/self/fd/*"):
            if os.path.realpath(descriptor_path) in paths:
                raise PermissionError(13, "The file is open", str(paths))


sys.addaudithook(check_windows_rules)
from noisy_sed.main import main

for command in commands:
    if command[0] == "delete":
        os.remove(command[1])
    else:
        assert main(command) == 0, command
import noisy_sed.data.sources.tfds
"""


def test_commands_run_without_what_windows_and_macos_lack(tmp_path, tiny_flags, tone_manifest_path):
    run, seed_directory = tmp_path / "run \N{SNOWMAN}", tmp_path / "run \N{SNOWMAN}/trials/main/seed_0"
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    for name in ("train", "dev", "test"):
        vectors = rng.normal(size=(60, 3)) + 6 * np.eye(3)[labels]
        np.savez(tmp_path / f"{name}.npz", vectors=vectors, labels=np.array(["a", "b", "\N{SNOWMAN}"])[labels])
    train = [*tiny_flags, f"--workdir={run}", f"--config.data.cache_dir={tmp_path}/cache"]
    commands = [
        train,
        ["delete", f"{seed_directory}/outputs.npz"],
        ["delete", f"{seed_directory}/checkpoints/epoch_3.msgpack"],
        train,
        ["predict", str(run), str(tone_manifest_path.parent / "low"), f"--out={tmp_path}/predictions.csv"],
        ["audit", str(run), f"--out={tmp_path}/audit"],
        ["report", str(run)],
        [
            *("openset", "--config=configs/openset_kse.py", f"--workdir={tmp_path}/openset"),
            *(f"--config.data.{name}={tmp_path}/{name}.npz" for name in ("train", "dev", "test")),
            *("--config.protocol.repeats=0", "--config.compare.detectors=()"),
        ],
    ]
    arguments = json.dumps([MISSING_MODULES, MISSING_ATTRIBUTES, commands])
    result = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-c", DRIVER, arguments],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},  # that of a redirected stream on Windows
        capture_output=True,
        encoding="cp1252",
    )
    assert result.returncode == 0, result.stderr
    assert "resumes after epoch 2" in result.stderr
    assert len((tmp_path / "predictions.csv").read_bytes().splitlines()) == 1 + 18
    for path in (run / "report.html", tmp_path / "audit/cleaned.csv", tmp_path / "openset/results.json"):
        assert path.stat().st_size


@pytest.mark.parametrize("failure_count", [3, 100])
def test_file_that_is_open_elsewhere_is_replaced_and_deleted_once_closed(tmp_path, monkeypatch, failure_count):
    files.write_text(path := tmp_path / "metrics.jsonl", "old")
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: None))

    def deny_access(method_name):
        method, attempts = getattr(Path, method_name), iter(range(1000))

        def call_method(*arguments):
            if next(attempts) < failure_count:
                raise PermissionError(13, "Access is denied")
            return method(*arguments)

        monkeypatch.setattr(Path, method_name, call_method)

    deny_access("replace")
    if failure_count == 100:
        with pytest.raises(OSError, match=r"metrics\.jsonl cannot be written: Access is denied"):
            files.write_text(path, "new")
        assert path.read_text() == "old"
        return
    files.write_text(path, "new")
    assert path.read_text() == "new"
    deny_access("unlink")
    files.delete_file(path)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["aux", "NUL", "com1.a"])
def test_device_name_cannot_name_trial_on_windows(monkeypatch, name):
    assert sweeps.expand_sweep(train_defaults(), [{"name": name}])[0].name == name
    monkeypatch.setattr(sweeps, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(InputError, match="Windows reserves"):
        sweeps.expand_sweep(train_defaults(), [{"name": name}])


def test_drive_letter_is_not_url_scheme():
    assert files.resolve_path("C://runs/a") == Path("C://runs/a")
    with pytest.raises(InputError, match="neither a local path"):
        files.resolve_path("s3://runs/a")

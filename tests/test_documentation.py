"""Runs the manual's examples, and checks its config table and links."""

import importlib.util
import logging
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from noisy_sed.config.train import create_schema
from noisy_sed.main import main

REPOSITORY_ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
PROGRAM_PATTERN = "noisy-sed|python -m noisy_sed.main"


def extract_commands(page, program_pattern):
    """Returns the arguments of each line of `page` that starts with `program_pattern`."""
    text = page.read_text("utf-8").replace("\\\n", " ")
    lines = re.findall(rf"^ *(?:{program_pattern}) (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def extract_python_code(page_name):
    text = (DOCS_DIRECTORY / page_name).read_text("utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def run_python_examples(page_name):
    namespace = {"__name__": "example"}
    exec(extract_python_code(page_name), namespace)
    return namespace


@pytest.fixture(scope="module")
def documentation_directory(tmp_path_factory, tone_manifest_path, tiny_flags, write_tone):
    """A directory with a small substitute for every file that the manual's examples name."""
    directory = tmp_path_factory.mktemp("documentation")
    for name in ("sounds", "new_sounds", "more_sounds", "."):
        shutil.copytree(tone_manifest_path.parent, directory / name, dirs_exist_ok=True)
    for name in ("clips.csv", "list.csv"):
        shutil.copy(tone_manifest_path, directory / name)
    write_tone(directory / "bark.wav")
    write_tone(directory / "night.flac", seconds=12)
    rng = np.random.default_rng(0)
    for name, row_count in {"clips": 54, "new": 5, "more": 5}.items():
        np.save(directory / f"{name}.npy", rng.normal(size=(row_count, 8)) + 4 * np.eye(8)[np.arange(row_count) // 18])
    header = ["id", "duration", "language", *(f"v{index}" for index in range(8))]
    for name in ("train", "dev", "test"):
        rows = (
            [f"{name}{index}", "1.5", "abc"[index % 3], *map(str, rng.normal(index % 3, 1, 8))] for index in range(90)
        )
        (directory / f"{name}.tsv").write_text("".join("\t".join(row) + "\n" for row in (header, *rows)))
    assert main([*tiny_flags, f"--workdir={directory}/runs/NAME"]) == 0
    return directory


def test_config_table_matches_schema():
    rows = re.findall(r"^\| `.*", (DOCS_DIRECTORY / "config.md").read_text("utf-8"), re.MULTILINE)
    expected_rows = [
        f"| `{key}` | `{setting.default!r}` | {setting.description} | {setting.describe_values()} |"
        for key, setting in create_schema().settings.items()
    ]
    assert sorted(rows) == sorted(expected_rows)


def test_config_and_sweep_examples_define_documented_trials(tmp_path, capsys):
    config_path = tmp_path / "example.py"
    config_path.write_text(extract_python_code("config.md") + extract_python_code("sweeps.md"))
    assert main(["trials", f"--config={config_path}"]) == 0
    assert capsys.readouterr().out.split() == ["cce", "loss.name=lq,loss.q=0.5", "loss.name=lq,loss.q=0.7"]


def test_python_examples_train_and_log_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.NOTSET, "noisy_sed"):  # restores the level that the example sets
        namespace = run_python_examples("python.md")
    assert namespace["results"]["trials"][0]["accuracy"]["mean"] > 50
    assert namespace["features"].shape == (101, 96)
    assert any(record.name.startswith("noisy_sed") and record.levelno == logging.INFO for record in caplog.records)


def test_orbax_example_reproduces_prediction(documentation_directory, monkeypatch):
    monkeypatch.chdir(documentation_directory)
    namespace = run_python_examples("runs.md")
    run = namespace["run"]
    row = run.predict("bark.wav", top_k=3).iloc[0]
    expected = {row[f"label{suffix}"]: row[f"probability{suffix}"] for suffix in ("", "_2", "_3")}
    assert dict(zip(run.classes, namespace["probabilities"].tolist(), strict=True)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_commands(page, PROGRAM_PATTERN)], ids=lambda page: page.stem
)
def test_documented_commands_succeed(page, documentation_directory, tiny_flags, monkeypatch, capsys):
    """Training uses one seed, one epoch and a small network, and the tones if the documented source is absent."""
    monkeypatch.chdir(documentation_directory)
    shutil.rmtree("audit", ignore_errors=True)
    for arguments in extract_commands(page, PROGRAM_PATTERN):
        if arguments[0].startswith("--") or arguments[0] == "prepare":
            size_flags = [*tiny_flags[1:], "--config.seeds=0", "--config.train.max_epochs=1"]
            source_flags = [
                flag for flag in arguments if "data.source=" in flag and Path(flag.partition("=")[2]).exists()
            ]
            model_flags = [] if "--config=configs/robust.py" in arguments else ["--config.model.name=baseline"]
            arguments += size_flags + source_flags + model_flags
        assert main(arguments) == 0, f"{arguments}: {capsys.readouterr().err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_modules_and_make_targets_exist(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / (relative_path or page.name)
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert all(importlib.util.find_spec(arguments[0]) for arguments in extract_commands(page, "python -m"))
    makefile = (REPOSITORY_ROOT / "Makefile").read_text()
    assert all(f"\n{arguments[0]}:" in makefile for arguments in extract_commands(page, "make"))

import json
import shutil

import pytest

import noisy_sed
from noisy_sed.data.sources.manifest import read_manifest
from noisy_sed.main import main


@pytest.fixture
def moved_project(run_directory, data_directory, tmp_path):
    """A copy of the project whose run refers to a directory that does not exist."""
    project = shutil.copytree(run_directory.parent, tmp_path / "projects/new")
    for path in (*project.glob("run/clips/*"), *project.glob("run/trials/*/trial.json")):
        old_directory = json.dumps(str(data_directory.parent))[1:-1]
        path.write_text(path.read_text().replace(old_directory, "/home/old/project"))
    return project


def test_cleaned_manifest_has_working_paths_and_can_move_again(moved_project, tmp_path, capsys):
    assert main(["audit", f"{moved_project}/run", f"--out={moved_project}/audit"]) == 0
    assert "have moved" not in capsys.readouterr().err
    project = moved_project.rename(tmp_path / "third")
    clips = read_manifest(project / "audit/cleaned.csv")
    assert all(clip.audio.resolve().is_relative_to(project / "data") and clip.audio.exists() for clip in clips)
    assert noisy_sed.load(project / "run").stored_trial.input_files == [str(project / "data/manifest.csv")]


def test_files_of_same_names_with_other_content_are_not_taken(moved_project, write_tone):
    for index, path in enumerate(moved_project.glob("data/**/*.wav")):
        write_tone(path, seed=index)
    (moved_project / "data/manifest.csv").unlink()
    assert noisy_sed.load(moved_project / "run").clips.file.str.startswith("/home/old").all()


def test_audio_outside_the_project_keeps_absolute_paths(run_directory, data_directory, tmp_path):
    shutil.copytree(run_directory, tmp_path / "project/run")
    assert main(["audit", f"{tmp_path}/project/run", f"--out={tmp_path}/project/audit"]) == 0
    (tmp_path / "a/b").mkdir(parents=True)
    project = (tmp_path / "project").rename(tmp_path / "a/b/project")
    assert all(clip.audio.exists() for clip in read_manifest(project / "audit/cleaned.csv"))


def test_copy_of_project_uses_its_own_audio(run_directory, tmp_path):
    project = shutil.copytree(run_directory.parent, tmp_path / "copy")
    assert noisy_sed.load(project / "run").clips.file.str.startswith(str(project)).all()

"""Command-line arguments for the launch scripts."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
LAUNCH_DIRECTORY = REPOSITORY_ROOT / "launch"

SPECIAL_CHARACTER_ARGS = [
    "--config.seeds=(0, 1)",
    "--config.a=two  spaces, 'single' \"double\" \\n\\",
    "--config.b=$(touch expanded) `touch expanded` $HOME $$ ; * ! & {a,b} %s #",
    "--config.c=line\nbreak\ttab\n",
    "--config.d=café ☃1",
    "",
]
MAIN_ARGS = ["-m", "noisy_sed.main"]
CONFIG_FLAG, WORKDIR_FLAG = "--config=configs/table1.py", "--workdir=gs://bucket/a run"
JOB_ARGS = ["--", CONFIG_FLAG, WORKDIR_FLAG]
TPU_OPTIONS = ["--name=pod", "--zone=z", "--pause=0"]
CREATE_OPTIONS = ["--type=v5litepod-16", "--runtime=image"]
GKE_OPTIONS = ["--name=job", "--cluster=c", "--zone=z", "--project=p", "--type=v6e-16", "--image=image"]

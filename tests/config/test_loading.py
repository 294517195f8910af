import re
from pathlib import Path

import pytest

from noisy_sed.config import train
from noisy_sed.config.loading import ConfigFile
from noisy_sed.main import main

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
PAPER_CONFIG_PATHS = sorted([*CONFIG_DIRECTORY.glob("baseline_*.py"), *CONFIG_DIRECTORY.glob("dense_*.py")])


def test_misspelt_key_in_config_file_error_suggests_key(tmp_path, capsys):
    text = (CONFIG_DIRECTORY / "dense_lq.py").read_text()
    (tmp_path / "custom.py").write_text(text.replace("loss.name", "loss.nmae"))
    assert main([f"--config={tmp_path}/custom.py"]) == 1
    assert re.search(r'(?s)custom\.py.*Did you mean "name"', capsys.readouterr().err)


def test_overrides_are_parsed_by_setting_type():
    overrides = {"seeds": "(1, 2,)", "smoothing.low_noise_classes": "Dog bark,007", "prune.q": "1", "discard.q": "None"}
    config = ConfigFile("configs/dense_lq.py").load_config(train.create_schema, overrides)
    assert (config.seeds, config.smoothing.low_noise_classes) == ((1, 2), ("Dog bark", "007"))
    assert (config.prune.q, config.discard.q) == (1.0, None)


@pytest.mark.parametrize("path", PAPER_CONFIG_PATHS, ids=lambda path: path.stem)
def test_packaged_config_is_valid_and_enables_methods_in_its_name(path):
    config = ConfigFile(path).load_config(train.create_schema)
    train.validate_config(config)
    enabled_by_name = {
        config.model.name: True,
        config.loss.name: True,
        "discard": config.discard.threshold != "none",
        "prune": config.prune.threshold != "none",
        "lsr": config.smoothing.eps,
        "grouped": config.smoothing.delta,
        "mixup": config.mixup.alpha,
        "warmup": config.mixup.warmup_epochs,
    }
    enabled_names = {name for name, is_enabled in enabled_by_name.items() if is_enabled}
    assert enabled_names - {"cce"} == set(path.stem.split("_")) - {"cce"}

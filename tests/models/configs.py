"""Real models' configs, from the folder that MODEL_CONFIGS names."""

import os
import shutil
from pathlib import Path

import pytest

CONFIGS = Path(os.environ.get("MODEL_CONFIGS", "/nowhere"))


def config_names():
    files = CONFIGS.glob("*_config.json")
    return sorted({file.name.partition("_")[0] for file in files})


def copy_configs(name, folder):
    """Each file is named OWNER--MODEL_FILE."""
    if not CONFIGS.is_dir():
        pytest.skip("MODEL_CONFIGS is not a folder of real models' configs")
    for file in CONFIGS.glob(f"{name}_*"):
        shutil.copy(file, folder / file.name.removeprefix(f"{name}_"))
    return folder

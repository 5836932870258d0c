import sys
import zipfile

import pytest

from support import ROOT, run


def test_help_imports_no_heavy_library():
    printed = run([sys.executable, "-X", "importtime", "-m", "pipeline", "--help"])
    assert "shard" in printed.stdout
    assert not [name for name in ("torch", "numpy", "wandb") if f" {name}\n" in printed.stderr]


def test_the_wheel_carries_the_recipes(tmp_path):
    wheel_builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder
    (wheel,) = wheel_builder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"pipeline/conf/{recipe.name}" for recipe in (ROOT / "conf").iterdir()} <= set(names)
    assert not [name for name in names if name.startswith(("tests", "conf"))]

"""The package as pip installs it, used outside the checkout."""

import os
import site
import sys
from pathlib import Path

import pytest

from support import ROOT, micro_overrides, micro_settings, needs, real_data, result_of, run


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of an environment with our wheel, which borrows the tests' libraries."""
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    pip = [folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run([*pip, os.environ.get("YOLOV3_TEST_INSTALL", wheel)])
    assert (packages / "pipeline/py.typed").exists() and not (packages / "conf").exists()
    assert {path.name for path in (packages / "pipeline/conf").iterdir()} == {
        path.name for path in (ROOT / "conf").iterdir()
    }
    return folder / "bin"


def test_two_nodes_train_from_the_command_and_from_a_script(installed, shards, tmp_path):
    script = tmp_path / "scripts/train.py"
    script.parent.mkdir()
    script.with_name("beside.py").write_text("def invert(image, boxes, classes, rng): return ~image, boxes, classes")
    overrides = micro_overrides(shards, "scripted", "augment.custom=beside:invert")
    script.write_text(
        f"import pipeline\nprint(pipeline.__file__, pipeline.train('quick', {overrides}, nodes=2).finished)"
    )
    (tmp_path / "pipeline.py").write_text("raise SystemExit('This is the user\\'s own pipeline.py')")

    printed = run([installed / "yolov3", "run", "quick", "--nodes=2", *micro_settings(shards, "run")]).stdout
    assert "2 ranks" in printed and "Best: AP" in printed
    location, finished = run([installed / "python", script]).stdout.split()
    assert Path(location).is_relative_to(installed.parent) and finished == "True"


@needs("slurmd")
def test_a_slurm_job_is_submitted(installed, shards, tmp_path):
    submit = [installed / "yolov3", "submit", "quick", "--nodes=2", *micro_settings(shards, tmp_path / "run")]
    then_wait = '"$@" && while [[ -n $(squeue -h) ]]; do sleep 0.2; done'
    run([real_data("tools/with-slurm"), "bash", "-c", then_wait, "bash", *submit])
    assert "2 ranks" in next(tmp_path.glob("run/logs/slurm-train-*.log")).read_text()
    assert "AP" in result_of(tmp_path / "run", 12)

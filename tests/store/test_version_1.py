"""What the code of release 0.1.0 wrote, opened by today's."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from pipeline.cli import _parser
from pipeline.store.model_file import load_model
from support import MICRO_CFG, ROOT, YOLOV3, result_of, run

RELEASE = "007b1b2"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs a command of that release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "pipeline", "conf"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return lambda *arguments: run([*YOLOV3, *arguments], env=os.environ | {"PYTHONPATH": str(folder)}).stdout


@pytest.mark.parametrize(("name", "steps"), [(MICRO_CFG, 200), ("timm/mobilenetv3_small_050", 2)])
def test_a_released_run_is_found_scored_alike_and_finished_to_the_same_weights(
    name, steps, released, scenes, cli, tmp_path
):
    settings = [
        f"data.source={scenes}",
        f"model.name={name}",
        "model.size=64",
        f"train.steps={steps}",
        "train.device=cpu",
    ]
    settings += [
        f"checkpoint.every_steps={steps // 2}",
        "tracking.mode=disabled",
        "train.precision=fp32",
        "optimizer.clip_norm=0",
    ]
    released("train", "quick", *settings)
    (folder,) = (tmp_path / "runs").iterdir()
    released("eval", folder)
    old_model = shutil.copy(folder / "models/last.safetensors", tmp_path / "old.safetensors")
    assert "blocks.0" in min(load_file(old_model)) and "anchor head" in cli("status", folder)
    assert " images: AP" not in cli("eval", folder)  # Its result still stands.

    detections = (folder / f"eval/step-{steps}/detections.json").read_text()
    result = result_of(folder, steps)
    shutil.rmtree(folder / "eval")
    cli("eval", folder)
    assert result_of(folder, steps)["AP"] == pytest.approx(result["AP"], abs=1e-3) and len(detections) > 100

    shutil.rmtree(folder / f"checkpoints/step-{steps}")
    shutil.rmtree(folder / "models")
    half_trained = shutil.copytree(folder, tmp_path / "half-trained", symlinks=True)
    for command in (["quick", *settings], [folder / "config.yaml"]):
        shutil.rmtree(folder)
        shutil.copytree(half_trained, folder, symlinks=True)
        assert f"Resuming from step {steps // 2}" in cli("train", *command)
        finished, expected = (
            load_model(path)[1].state_dict() for path in (folder / "models/last.safetensors", old_model)
        )
        torch.testing.assert_close(finished, expected, rtol=0, atol=0)
    assert "already" in cli("train", folder / "config.yaml")


def test_every_command_in_the_released_docs_is_still_understood(released):
    found = run(
        ["git", "-C", ROOT, "grep", "-hE", r"^(\.venv/bin/)?yolov3 ", RELEASE, "--", "README.md", "docs"]
    ).stdout
    commands = [shlex.split(re.sub(r"\[(--.*?)\]", r"\1", line), comments=True)[1:] for line in found.splitlines()]
    assert len(commands) > 15
    for command in commands:
        assert _parser().parse_args(command).command

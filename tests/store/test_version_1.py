"""What the code of release 0.1.0 wrote, opened by today's."""

import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
from functools import partial
from hashlib import sha256

import pytest
import torch
from safetensors.torch import load_file

from pipeline.cli import _parser
from pipeline.imaging.images import load_picture
from pipeline.inference import detector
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


def assert_same_step(before, found, expected):
    """Releases add up in different orders, so their weights move alike only to within rounding."""
    before, found, expected = (
        torch.cat([weight.detach().flatten() for weight in load_model(path)[1].parameters()])
        for path in (before, found, expected)
    )
    assert (found - expected).norm() < 0.002 * (expected - before).norm()


@pytest.mark.parametrize(("name", "steps"), [(MICRO_CFG, 200), ("timm/mobilenetv3_small_050", 2)])
def test_a_released_run_is_found_scored_alike_and_goes_on_as_it_would_have(
    monkeypatch, name, steps, released, scenes, cli, tmp_path
):
    settings = [
        f"data.source={scenes}",
        f"model.name={name}",
        "model.size=64",
        f"train.steps={steps}",
        "train.device=cpu",
    ]
    settings += [
        f"checkpoint.every_steps={steps - 1}",
        f"eval.every_steps={steps - 1}",
        "tracking.mode=disabled",
        "train.precision=fp32",
        "optimizer.clip_norm=0",
    ]
    released("train", "quick", *settings)
    (folder,) = (tmp_path / "runs").iterdir()
    released("eval", folder)
    old_model = shutil.copy(folder / "models/last.safetensors", tmp_path / "old.safetensors")
    model_before = shutil.copy(folder / f"models/step-{steps - 1}.safetensors", tmp_path / "before.safetensors")
    assert "blocks.0" in min(load_file(old_model)) and "anchor head" in cli("status", folder)
    assert " images: AP" not in cli("eval", folder)  # Its result still stands.

    detections = (folder / f"eval/step-{steps}/detections.json").read_text()
    result = result_of(folder, steps)
    shutil.rmtree(folder / "eval")
    # That release predicted on JPEGs that were decoded at a reduced size, as training still does.
    monkeypatch.setattr(detector, "load_picture", partial(load_picture, canvas=(64, 64)))
    cli("eval", folder)
    assert result_of(folder, steps)["AP"] == pytest.approx(result["AP"], abs=1e-3) and len(detections) > 100

    shutil.rmtree(folder / f"checkpoints/step-{steps}")
    shutil.rmtree(folder / "models")
    half_trained = shutil.copytree(folder, tmp_path / "half-trained", symlinks=True)
    for command in (["quick", *settings], [folder / "config.yaml"]):
        shutil.rmtree(folder)
        shutil.copytree(half_trained, folder, symlinks=True)
        assert f"Resuming from step {steps - 1}" in cli("train", *command)
        assert_same_step(model_before, folder / "models/last.safetensors", old_model)
    assert "already" in cli("train", folder / "config.yaml")


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


def test_a_released_run_keeps_its_hold_out_and_its_pickle_runs_no_code(released, dataset, cli, refused, tmp_path):
    for path in sorted((dataset / "train").iterdir())[1::2]:
        shutil.copy(dataset / "train/000001.jpg", path)  # Today these would all go to one side.
    settings = [f"data.source={dataset}/annotations/instances_train.json", f"model.name={MICRO_CFG}", "model.size=64"]
    settings += [
        "train.steps=4",
        "checkpoint.every_steps=2",
        "eval.every_steps=2",
        "tracking.mode=disabled",
        "train.device=cpu",
    ]
    settings += ["train.precision=fp32", "optimizer.clip_norm=0"]
    released("train", "quick", *settings)
    (folder,) = (tmp_path / "runs").iterdir()
    old = shutil.copytree(folder, tmp_path / "old")
    shutil.rmtree(folder / "checkpoints/step-4")
    assert "Resuming from step 2" in cli("train", "quick", *settings)
    assert_same_step(
        old / "models/step-2.safetensors", folder / "models/last.safetensors", old / "models/last.safetensors"
    )
    cli("eval", folder, "--conf=0")
    scored = json.loads((folder / "eval/conf=0.0/step-4/detections.json").read_text())
    assert {row["image_id"] for row in scored} == {
        row["image_id"] for row in json.loads((old / "holdout.json").read_text())
    }

    shutil.rmtree(old / "checkpoints/step-4")
    (old / "checkpoints/step-2/.metadata").write_bytes(planted := pickle.dumps(Planted()))
    record = json.loads((path := old / "checkpoints/step-2/checkpoint.json").read_text())
    record["sha256"][".metadata"] = sha256(planted).hexdigest()
    path.write_text(json.dumps(record))
    assert "other than tensors" in refused("train", old / "config.yaml") and not (tmp_path / "planted").exists()


def test_every_command_in_the_released_docs_is_still_understood(released):
    found = run(
        ["git", "-C", ROOT, "grep", "-hE", r"^(\.venv/bin/)?yolov3 ", RELEASE, "--", "README.md", "docs"]
    ).stdout
    commands = [shlex.split(re.sub(r"\[(--.*?)\]", r"\1", line), comments=True)[1:] for line in found.splitlines()]
    assert len(commands) > 15
    for command in commands:
        assert _parser().parse_args(command).command

"""The user's own augmentation, loss and backbone. The working ones are those of docs/extending.md."""

import shlex
import shutil
import sys

import pytest
import yaml

import pipeline
from pipeline.config.load import load_config
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.tracking.metrics_log import read_rows
from support import YOLOV3, assert_same_weights, code_blocks, micro_settings, run

FAULTY = """
import random

import numpy as np
from torch import nn

own_rng = np.random.default_rng()
number = 3

def crop(image, boxes, classes, rng): return image[:9], boxes, classes
def floats(image, boxes, classes, rng): return image / 255, boxes, classes
def fewer_boxes(image, boxes, classes, rng): return image, boxes[1:], classes
def mirrored(image, boxes, classes, rng): return image, boxes[:, [2, 1, 0, 3]], classes
def renumber(image, boxes, classes, rng): return image, boxes, classes + 7
def only_image(image): return image
def raising(image, boxes, classes, rng): return {}["key"]
def unseeded(image, boxes, classes, rng): return own_rng.permutation(image), [], []
def global_draws(image, boxes, classes, rng): return np.random.permutation(image) // random.randint(1, 9), [], []
def one_map(): return nn.Conv2d(3, 8, 1)
"""


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "broken.py").write_text("import absent_library")
    (tmp_path / "my_parts.py").write_text("\n".join(code_blocks("docs/extending.md", "python")))
    yield
    for name in ("faulty", "my_parts"):
        sys.modules.pop(name, None)


def test_the_documented_parts_train_on_two_ranks_resume_exactly_and_are_evaluated(scenes, cli, refused, tmp_path):
    def documented(command, run_dir):
        return shlex.split(
            command.replace("\\\n", " ").replace("path/to/dataset", str(scenes)).replace("runs/own", run_dir)
        )[1:]

    training, using = code_blocks("docs/extending.md", "sh")
    short = ["model.size=96", "train.steps=60", "checkpoint.every_steps=30", "data.workers=1", "tracking.mode=disabled"]
    short += ["checkpoint.keep=2"]
    printed = run([*YOLOV3, *documented(training, "unbroken"), "--gpus=0", *short]).stdout
    assert (
        "2 ranks" in printed
        and "my_parts:SmallBackbone" in printed
        and "Best: AP" in printed
        and "warning" not in printed
    )
    rows = read_rows(tmp_path / "unbroken/metrics.jsonl")
    assert rows[-1]["l1"] < rows[0]["l1"] and rows[-1]["loss"] < rows[0]["loss"]

    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=shutil.ignore_patterns("step-60*", "*st.safe*"))
    assert "from step 30" in run([*YOLOV3, *documented(training, "run"), "--gpus=0", *short, "data.workers=2"]).stdout
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")

    model, training_on = "run/models/best.safetensors", ["run.dir=child", "train.steps=2", "tracking.mode=disabled"]
    for command in (
        ["predict", model, scenes / "val", "--out=out"],
        ["eval", model, "--data", scenes],
        ["export", model, "model.onnx", "--format=onnx"],
        ["summary", model],
        ["train", "quick", *training_on, f"data.source={scenes}", f"model.weights={model}"],
    ):
        assert "--plugin my_parts" in refused(*command) and "my_parts" not in sys.modules
    with pytest.raises(pipeline.UserError, match="--plugin my_parts"):
        pipeline.Detector.load(model, plugins=["faulty"])

    shutil.copytree(scenes / "val", tmp_path / "photos")
    for command in using.splitlines():
        cli(*documented(command, "run"))
    assert (tmp_path / "predictions/detections.json").exists() and (tmp_path / "own.onnx").exists()
    cli("train", "quick", *training_on, f"data.source={scenes}", f"model.weights={model}", "--plugin=my_parts")
    assert yaml.safe_load((tmp_path / "child/config.yaml").read_text())["model"]["name"] == "my_parts:SmallBackbone"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("augment.custom=absent:blur", "No module named 'absent'"),
        ("augment.custom=broken:blur", "broken.py:1: No module named 'absent_library'"),
        ("augment.custom=faulty:crops", "no function or class 'crops'. Did you mean crop?"),
        ("augment.custom=faulty:number", "no function or class 'number'"),
        ("augment.custom=parts/faulty.py", "not an import path"),
        ("augment.custom=__main__:crop", "module of its own"),
        ("augment.custom=faulty.crop", "shape (9, 64, 3). Keep it uint8, of shape (64, 64, 3)"),
        ("augment.custom=faulty:floats", "a float64 image"),
        ("augment.custom=faulty:fewer_boxes", "Give (N, 4) and (N,)"),
        ("augment.custom=faulty:mirrored", "not in order"),
        ("augment.custom=faulty:renumber", "a class that the dataset lacks"),
        ("augment.custom=faulty:only_image", "must take (image, boxes, classes, rng)"),
        ("augment.custom=faulty:raising", "KeyError at"),
        ("loss.name=absent:Loss", "No module named 'absent'"),
        ("loss.name=faulty:crop", "is not a loss"),
        ("loss.name=pipeline.loss:AnchorFreeLoss", "does not suit this network's head"),
        ("loss.name=focal", "Use default, classic, paper or an import path"),
        ("model.name=absent:Backbone", "No module named 'absent'"),
        ("model.name=faulty:crop", "cannot be built"),
        ("model.name=faulty:one_map", "gave maps of shapes"),
    ],
)
def test_a_faulty_part_is_named_with_its_key_before_training(setting, cause, shards, refused, tmp_path):
    message = refused("run", "quick", *micro_settings(shards, "run", setting))
    assert message.startswith(setting.partition("=")[0]) and cause in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "is_exact"), [("global_draws", True), ("unseeded", False)])
def test_global_generators_are_seeded_and_an_unseeded_one_is_noticed(name, is_exact, shards, caplog):
    plan_run(load_config("quick", micro_settings(shards, "run", f"augment.custom=faulty:{name}")), "quick", Machine())
    assert ("cannot be repeated" not in caplog.text) == is_exact

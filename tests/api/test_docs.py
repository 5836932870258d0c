"""The examples of the tutorial and of the Python page, as they are written but for their time budgets."""

import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import pytest

from support import code_blocks, needs_downloads, run

pytestmark = needs_downloads


@pytest.fixture(autouse=True)
def photos(scenes, tmp_path):
    shutil.copytree(scenes / "val", tmp_path / "photos")
    shutil.copy(scenes / "val/000001.jpg", "photo.jpg")


def test_the_tutorial(scenes, tmp_path):
    for split in ("train", "val"):
        labels = json.loads((scenes / f"annotations/instances_{split}.json").read_text())
        shutil.copytree(scenes / split, tmp_path / "my-data/images" / split)
        (folder := tmp_path / "my-data/labels" / split).mkdir(parents=True)
        images = {image["id"]: image for image in labels["images"]}
        for label in labels["annotations"]:
            image, (x, y, w, h) = images[label["image_id"]], label["bbox"]
            relative = (
                (x + w / 2) / image["width"],
                (y + h / 2) / image["height"],
                w / image["width"],
                h / image["height"],
            )
            with (folder / Path(image["file_name"]).with_suffix(".txt")).open("a") as file:
                print(label["category_id"] - 1, *relative, file=file)
    (tmp_path / "my-data/data.yaml").write_text(code_blocks("docs/tutorial.md", "yaml")[0])

    _installing, *commands = code_blocks("docs/tutorial.md", "sh")
    script = "".join(commands).replace("train.minutes=10", "train.steps=100 model.size=128")
    run(["bash", "-ec", script], env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    assert json.loads((tmp_path / "predictions/detections.json").read_text())
    ours, client = (
        run([sys.executable, "-c", block]).stdout.splitlines() for block in code_blocks("docs/tutorial.md", "python")
    )
    best_name, *best = ours[0].split()
    candidates = [list(map(float, numbers)) for name, *numbers in map(str.split, client) if name == best_name]
    assert pytest.approx(list(map(float, best)), abs=2) in candidates


@pytest.mark.slow
def test_the_python_page(scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "my-data")
    writer = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 12, (160, 128))
    writer.write(cv2.imread("photo.jpg"))
    writer.release()
    script = "\n".join(code_blocks("docs/python.md", "python"))
    assert '"train.minutes": 10' in script
    printed = run([sys.executable, "-c", script.replace('"train.minutes": 10', '"train.steps": 20, "model.size": 96')])
    assert "clip.mp4 0" in printed.stdout and (tmp_path / "model.onnx").exists() and (tmp_path / "drawn.jpg").exists()

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detector, UserError
from support import sharded_boxes


def rows(folder):
    return json.loads((folder / "detections.json").read_text())


def test_folders_and_files_are_drawn_under_names_of_their_own(model, scenes, cli, tmp_path):
    inputs = [scenes / "val", scenes / "train/000001.jpg"]
    cli("predict", model, *inputs, "--out", "out")
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 22
    drawn, original = (np.asarray(Image.open(path), int) for path in (tmp_path / "out/000001-2.jpg", inputs[1]))
    assert drawn.shape == original.shape and np.abs(drawn - original).max() > 100
    assert {row["name"] for row in rows(tmp_path / "out")} == {"circle", "square", "triangle"}
    assert min(row["score"] for row in rows(tmp_path / "out")) > 0.25


def test_a_bad_file_is_named_and_the_others_are_done(model, scenes, cli, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    shutil.copy(scenes / "val/000001.jpg", tmp_path / "in/sub/Ünï côde.1.JPG")
    for name in ("bad.jpg", "bad.mp4", "notes.txt"):
        (tmp_path / "in" / name).write_text("no")
    for _ in range(2):  # The second call must not take the first one's drawings for input.
        printed = cli("predict", model, "in", "--out", "in/out", status=1)
        assert "bad.jpg: cannot be read" in printed and "bad.mp4: cannot be read" in printed
        assert {row["file"] for row in rows(tmp_path / "in/out")} == {"in/sub/Ünï côde.1.JPG"}


def test_inputs_are_never_overwritten(model, dataset, refused):
    assert "could overwrite" in refused("predict", model, dataset / "val", "--out", dataset / "val")
    assert "no such file" in refused("predict", model, "nowhere.jpg", "--out", "out")


def test_a_video_gives_a_video_and_numbered_frames(model, scenes, cli, tmp_path):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (160, 128))
    for path in sorted((scenes / "val").iterdir()):
        writer.write(cv2.imread(str(path)))
    writer.release()
    cli("predict", model, "clip.avi", "--out", "out", "--conf", "0.05", "--format", "yolo")
    assert len(list((tmp_path / "out/dataset").glob("*/clip-0000*"))) == 2 * 21
    drawn = cv2.VideoCapture("out/clip.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (21, 12)
    assert {row["frame"] for row in rows(tmp_path / "out")} == set(range(21))

    detector = Detector.load(model, conf=0.05)
    streamed = [(found.frame, name) for found in detector.stream("clip.avi") for name in found.names]
    assert streamed == [(row["frame"], row["name"]) for row in rows(tmp_path / "out")]


def test_a_detector_streams_a_folder_as_the_command_does(model, scenes, cli, tmp_path):
    cli("predict", model, scenes / "val", "--out", "out")
    detector = Detector.load(model)
    streamed = [(str(found.file), name) for found in detector.stream(scenes / "val") for name in found.names]
    assert streamed == [(row["file"], row["name"]) for row in rows(tmp_path / "out")] != []
    for source, message in (
        (scenes / "annotations", "no image or video"),
        ("nowhere.mp4", "cannot be read as a video"),
    ):
        with pytest.raises(UserError, match=message):
            next(detector.stream(source))


@pytest.mark.parametrize("form", ["coco", "yolo", "voc"])
def test_predictions_as_a_dataset_shard_to_the_same_boxes(form, model, scenes, cli, refused, tmp_path):
    shutil.copytree(scenes / "val", "in")
    Image.new("RGB", (90, 70)).save("in/empty & bare.png")
    Image.open("in/000002.jpg").save("in/000001.png")  # Its label file must not be that of 000001.jpg.
    cli("predict", model, "in", "--out", "out", "--format", form)
    assert "Left out of" not in cli("shard", "out", "shards")
    expected = {str(path): [] for path in sorted(Path("in").iterdir())}
    for row in rows(tmp_path / "out"):
        expected[row["file"]].append(pytest.approx((row["name"], *row["bbox"]), abs=0.01))
    found = sharded_boxes("shards/train")
    found["000001.png"] = found.pop("000001-2.png")
    assert {f"in/{name}": boxes for name, boxes in found.items()} == expected and not found["empty & bare.png"]
    assert "may hold labels that were corrected" in refused("predict", model, "in", "--out", "out", "--format", form)

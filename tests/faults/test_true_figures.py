"""A figure is right, or it is refused."""

import json
import shutil

import cv2
import numpy as np
import pytest

from support import micro_settings


def read(path):
    return json.loads(path.read_text())


def write_dataset(folder, images, annotations, categories):
    """`images` maps each id to its pixels."""
    (folder / "train").mkdir(parents=True)
    for number, pixels in images.items():
        cv2.imwrite(str(folder / f"train/{number}.jpg"), pixels)
    described = [{"id": number, "file_name": f"{number}.jpg"} for number in images]
    annotations = [label | {"id": number} for number, label in enumerate(annotations, 1)]
    (folder / "annotations").mkdir()
    labels = folder / "annotations/instances_train.json"
    labels.write_text(json.dumps({"images": described, "annotations": annotations, "categories": categories}))
    return labels


@pytest.fixture
def crowd(scenes, tmp_path):
    """One image of 130 scenes side by side. Gives its label file."""
    source = read(scenes / "annotations/instances_train.json")
    places = {image["id"]: divmod(number, 10) for number, image in enumerate(source["images"][:130])}
    tiles = [cv2.imread(str(scenes / "train" / image["file_name"])) for image in source["images"][:130]]
    pixels = np.vstack([np.hstack(tiles[row : row + 10]) for row in range(0, 130, 10)])
    annotations = [
        label | {"image_id": 1, "bbox": np.add(label["bbox"], [160 * place[1], 128 * place[0], 0, 0]).tolist()}
        for label in source["annotations"]
        if (place := places.get(label["image_id"]))
    ]
    return write_dataset(tmp_path / "crowd", {1: pixels}, annotations, source["categories"])


def test_score_takes_as_many_detections_as_the_labels_need(crowd, cli, tmp_path):
    labels = read(crowd)
    labels["annotations"] = [label | {"category_id": 1} for label in labels["annotations"]]
    crowd.write_text(json.dumps(labels))
    (tmp_path / "found.json").write_text(json.dumps([label | {"score": 1} for label in labels["annotations"]]))
    scores = json.loads(cli("score", crowd, "found.json", "--json"))
    assert scores["AP"] == pytest.approx(1) and scores["max_detections"] >= len(labels["annotations"]) > 200


def test_eval_and_predict_keep_a_crowded_images_objects(crowd, model, cli, tmp_path):
    for name, options in {"fitted": [], "cut": ["--max-detections=100"]}.items():
        cli("eval", model, "--data", crowd, "--size=640x672", "--out", name, *options)
    fitted, cut = (read(tmp_path / name / "metrics.json") for name in ("fitted", "cut"))
    assert fitted["AP50"] > 1.5 * cut["AP50"] > 0 and fitted["max_detections"] >= len(read(crowd)["annotations"])
    cli("predict", model, tmp_path / "crowd/train", "--size=640x672", "--conf=0.01", "--out", "drawn")
    assert len(read(tmp_path / "drawn/detections.json")) > 300


@pytest.mark.parametrize("noise", [0, 4])
def test_frames_of_one_clip_are_held_out_together(noise, scenes, shards, cli, tmp_path):
    source, rng = read(scenes / "annotations/instances_train.json"), np.random.default_rng(0)
    images, annotations = {}, []
    for clip, image in enumerate(source["images"][:10]):
        pixels = cv2.imread(str(scenes / "train" / image["file_name"]))
        for number in range(20 * clip, 20 * clip + 20):
            shaken = np.roll(pixels, (number % 20 // 4) * bool(noise), axis=1) + rng.normal(0, noise, pixels.shape)
            images[number] = shaken.clip(0, 255).astype(np.uint8)
            annotations += [
                row | {"image_id": number} for row in source["annotations"] if row["image_id"] == image["id"]
            ]
    write_dataset(tmp_path / "clips", images, annotations, source["categories"])
    train = ["train", "quick", "data.source=clips", *micro_settings(shards, "run", "checkpoint.every_steps=6")[2:]]
    assert "180 images in batches" in cli(*train)
    held_out = {image["image_id"] for image in read(tmp_path / "run/holdout.json")}
    assert len(held_out) == 20 and len({number // 20 for number in held_out}) == 1
    shutil.rmtree(tmp_path / "run/checkpoints/step-12")
    assert "180 images in batches" in cli(*train)
    cli("eval", "run", "--conf=0")
    assert {row["image_id"] for row in read(tmp_path / "run/eval/conf=0.0/step-12/detections.json")} == held_out


def test_other_classes_of_the_same_count_get_no_ap_and_a_new_head(model, dataset, edit_labels, cli, refused, tmp_path):
    for split in ("train", "val"):
        edit_labels(lambda labels: [kind.update(name=f"bird {kind['id']}") for kind in labels["categories"]], split)
    cli("shard", dataset, "birds")
    assert "are not the 3 classes (bird 1" in refused("eval", model, "--data", "birds/val", "--out", "out")
    settings = micro_settings(tmp_path / "birds", "run", f"model.weights={model}", "train.steps=1")
    assert "a new head for 3 classes" in cli("train", "quick", *settings)


def test_a_validation_set_with_no_boxes_is_refused_before_training(dataset, edit_labels, cli, refused, tmp_path):
    edit_labels(lambda labels: labels["annotations"].clear(), "val")
    cli("shard", dataset, "out")
    assert "no AP could be measured" in refused("train", "quick", *micro_settings(tmp_path / "out", "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "codec"), [("clip.avi", "MJPG"), ("clip.mkv", "MJPG")])
def test_a_truncated_video_is_not_passed_as_whole(name, codec, model, scenes, cli, tmp_path):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 12, (160, 128))
    for path in sorted((scenes / "val").iterdir()):
        writer.write(cv2.imread(str(path)))
    writer.release()
    cli("predict", model, name, "--out", "whole")
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    assert "of its 21 frames" in cli("predict", model, name, "--out", "cut", status=1)
    assert 0 < len(read(tmp_path / "cut/detections.json")) < len(read(tmp_path / "whole/detections.json"))

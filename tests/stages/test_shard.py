import io
import json
import sys

import numpy as np
import pytest
import webdataset
from PIL import Image

from pipeline.data.records import CROWD, training_boxes
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.imaging.images import load_picture
from support import run


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_webdataset_alone_reads_the_original_bytes_and_labels(scenes, shards):
    original = json.loads((scenes / "annotations/instances_val.json").read_text())
    samples = list(webdataset.WebDataset([str(shards / "val/val-000000.tar")], shardshuffle=False))
    labels = [json.loads(sample["json"]) for sample in samples]
    assert [sample["jpg"] for sample in samples] == [(scenes / "val" / one["file_name"]).read_bytes() for one in labels]
    stored = [label | {"image_id": one["image_id"]} for one in labels for label in one["annotations"]]
    assert sorted(stored, key=lambda label: label["id"]) == original["annotations"]
    assert [one["image_id"] for one in labels] != sorted(one["image_id"] for one in labels)


def test_the_same_content_gives_the_same_bytes_however_it_was_saved(dataset, shards, cli, tmp_path):
    path = dataset / "annotations/instances_train.json"
    labels = json.loads(path.read_text())
    labels["images"].reverse()
    for label in labels["annotations"]:
        label.update(image_id=str(label["image_id"]), bbox=[str(side) for side in label["bbox"]], iscrowd=False)
    path.unlink()
    path.with_name("Instances_TRAIN.JSON").write_bytes(
        json.dumps(labels, indent="\t").replace("\n", "\r\n").encode("utf-8-sig")
    )
    cli("shard", dataset, "out")
    assert manifest(tmp_path / "out/train")["fingerprint"] == manifest(shards / "train")["fingerprint"]


def test_only_a_changed_split_is_written_again(dataset, edit_labels, cli, tmp_path):
    def written():
        cli("shard", dataset, "out")
        return [(tmp_path / "out" / split / "manifest.json").stat().st_mtime_ns for split in ("train", "val")]

    first = written()
    assert written() == first
    edit_labels(lambda labels: labels["annotations"].pop())
    assert [now == before for now, before in zip(written(), first, strict=True)] == [False, True]


def test_a_few_faults_are_named_and_left_out(dataset, edit_labels, cli, tmp_path):
    (dataset / "train/000001.jpg").write_text("not an image")
    (dataset / "train/000002.jpg").write_bytes((dataset / "train/000002.jpg").read_bytes()[:1500])
    (dataset / "train/000003.jpg").unlink()
    Image.new("RGB", (80, 64)).save(dataset / "train/000004.jpg")

    def spoil(labels):
        for label, fault in zip(
            labels["annotations"], [{"image_id": 999}, {"category_id": 9}, {"bbox": [1]}], strict=False
        ):
            label.update(fault)

    edit_labels(spoil)
    printed = cli("shard", dataset, "out")
    for cause in (
        "1.jpg: cannot",
        "2.jpg: cannot",
        "3.jpg: no such",
        "4.jpg: is 80x64",
        "image_id 999",
        "category_id 9",
        "bbox [1.0]",
    ):
        assert cause in printed
    assert manifest(tmp_path / "out/train")["images"] == 127


def test_many_corrupt_images_fail_and_leave_nothing(dataset, refused, tmp_path):
    for path in sorted((dataset / "val").iterdir())[:5]:
        path.write_text("")
    assert "of 21 images are unusable" in refused("shard", dataset, "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels.pop("categories"), "missing required field `categories`"),
        (lambda labels: labels["images"].append(labels["images"][0]), "image id 1 is used 2 times"),
        (lambda labels: labels.update(images=labels["images"][:50]), "labels are unusable"),
        (lambda labels: [image.update(file_name="x.jpg") for image in labels["images"]], "--images"),
    ],
)
def test_misread_labels_fail(change, message, dataset, edit_labels, refused, tmp_path):
    path = edit_labels(change)
    printed = refused("shard", dataset, "out")
    assert message in printed and str(path) in printed and not (tmp_path / "out").exists()


@pytest.mark.parametrize("content", [b'{"images": [', b"", b"\xff\xfe{\x00", b'{"a":' + b"[" * 100_000], ids=range(4))
def test_malformed_json_is_named(content, refused, tmp_path):
    (tmp_path / "labels.json").write_bytes(content)
    assert refused("shard", "labels.json", "out").startswith("labels.json is not")


def test_a_missing_path_is_named(refused):
    assert refused("shard", "nowhere", "out").startswith("nowhere: no such")


def test_a_folder_that_is_not_ours_is_left_alone(dataset, refused):
    assert "not our shards" in refused("shard", dataset, dataset)
    assert len(list((dataset / "train").iterdir())) == 131


def test_a_folder_with_other_files_is_refused(scenes, refused, tmp_path):
    (tmp_path / "thesis.txt").write_text("precious")
    assert "thesis.txt" in refused("shard", scenes, ".")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_killed_run_leaves_nothing_that_looks_whole_and_the_next_clears_up(dataset, cli, tmp_path):
    kill_at_the_last_moment = (
        "import os, sys; from pipeline.data import sharding; from pipeline.cli import main; "
        "sharding.write_samples = lambda *_: os._exit(9); main(sys.argv[1:])"
    )
    run([sys.executable, "-c", kill_at_the_last_moment, "shard", dataset, "out"], status=9)
    assert not list((tmp_path / "out").glob("[!.]*"))
    cli("shard", dataset, "out")
    assert not list((tmp_path / "out").glob(".partial-*")) and manifest(tmp_path / "out/val")["images"] == 21


def test_crowds_and_empty_boxes_are_kept_for_scoring_and_not_trained_on(dataset, edit_labels, cli, tmp_path):
    boxes = [([10, 10, 20, 20], 1), ([200, 10, 20, 20], 0), ([150, 120, 20, 20], 0)]
    annotations = [{"image_id": 1, "category_id": 2, "bbox": box, "iscrowd": crowd} for box, crowd in boxes]
    cli("shard", edit_labels(lambda labels: labels.update(images=labels["images"][:1], annotations=annotations)), "out")
    (sample,) = ShardSet(Folder(tmp_path / "out/train"))
    corners, classes = training_boxes(sample.labels, {2: 1})
    assert (corners.tolist(), classes.tolist()) == ([[10, 10, 30, 30], [150, 120, 160, 128]], [CROWD, 1])
    assert len(sample.labels.annotations) == 3 and manifest(tmp_path / "out/train")["boxes"] == 1


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_stored_pixels_turn_with_them(orientation, cli, tmp_path):
    image = Image.new("RGB", (96, 64))
    image.paste("white", (8, 16, 40, 24))
    exif, content = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    image.save(content, "JPEG", exif=exif)
    (tmp_path / "a.1.jpg").write_bytes(content.getvalue())
    labels = {
        "images": [{"id": "first", "file_name": "a.1.jpg", "width": 96, "height": 64}],
        "annotations": [{"image_id": "first", "category_id": 0, "bbox": [8, 16, 32, 8]}],
        "categories": [{"id": 0, "name": "bar"}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    cli("shard", "labels.json", "out")
    (sample,) = ShardSet(Folder(tmp_path / "out/train"))
    rows, columns = np.nonzero(load_picture(sample.image).pixels[..., 0] > 128)
    assert sample.labels.annotations[0].bbox == (columns.min(), rows.min(), 8, 32)
    assert (sample.labels.file_name, sample.labels.image_id) == ("a.1.jpg", "first")

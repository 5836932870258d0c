"""One dataset, written in every format and saved in odd ways."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.data.records import CROWD, training_boxes
from pipeline.data.shard_reader import ShardSet
from pipeline.data.sources.recognise import read_splits
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from support import micro_settings, real_data, sharded_boxes

NAMES = ["007", "no", "red cell"]
WIDTH, HEIGHT = 200, 120
# By split and file: rows of class, x, y, width, height.
TRUTH = {
    "train": {
        "a.1.jpg": [(0, 10, 20, 50, 40), (2, 100.5, 0, 99.5, 120)],
        "b c.png": [(1, 33, 7, 21, 55)],
        "ячейка 细胞.webp": [(2, 5, 5, 9, 9)],
        "empty.bmp": [],
    },
    "val": {"a.1.jpg": [(1, 60, 60, 30, 30)], "0042.jpg": [(0, 1, 2, 3, 4)]},
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def write_images(folder, split):
    folder.mkdir(parents=True, exist_ok=True)
    for name in TRUTH[split]:
        Image.new("RGB", (WIDTH, HEIGHT), (len(name) * 9, len(split) * 40, 0)).save(folder / name)


def coco(root, labels="annotations/instances_{}2017.json", images="{}2017", words=("train", "val")):
    for split, word in zip(TRUTH, words, strict=True):
        write_images(root / images.format(word), split)
        content = {
            "images": [
                {"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT} for n, name in enumerate(TRUTH[split])
            ],
            "annotations": [
                {"image_id": n, "category_id": c, "bbox": box}
                for n, rows in enumerate(TRUTH[split].values())
                for c, *box in rows
            ],
            "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
        }
        write(root / labels.format(word), json.dumps(content, indent=1))


def official_coco(root):
    coco(root)
    for task in ("captions", "person_keypoints"):
        write(root / f"annotations/{task}_train2017.json", '{"images": [], "annotations": []}')
    write(root / "notes.json", '{"made": "today"}')


def yolo_labels(folder, split, polygons=False):
    for name, rows in TRUTH[split].items():
        lines = []
        for c, x, y, w, h in rows:
            points = [x, y + h / 2, x + w, y, x + w / 3, y + h] if polygons else [x + w / 2, y + h / 2, w, h]
            lines.append(
                " ".join([str(c), *(f"{v / side:.6f}" for v, side in zip(points, [WIDTH, HEIGHT] * 3, strict=False))])
            )
        if lines:
            write(folder / f"{Path(name).stem}.txt", "\n".join(lines) + "\n")


def ultralytics(root):
    for split in TRUTH:
        write_images(root / "images" / split, split)
        yolo_labels(root / "labels" / split, split)
    write(root / "val.txt", "".join(f"./images/val/{name}\n" for name in TRUTH["val"]))
    names = "".join(f"  {index}: {name}\n" for index, name in enumerate(NAMES))
    write(
        root / "cells.yaml",
        f"path: ../datasets/cells\ntrain: [images/train]\nval: val.txt\ntest:\nnames:\n{names}download: touch ran\n",
    )


def roboflow_yolo(root):
    for split, word in zip(TRUTH, ("train", "valid"), strict=True):
        write_images(root / word / "images", split)
        yolo_labels(root / word / "labels", split, polygons=True)
    write(
        root / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\nnames: {NAMES}\n",
    )


def darknet(root):
    for split in TRUTH:
        write_images(root / f"obj_{split}_data", split)
        yolo_labels(root / f"obj_{split}_data", split)
        write(root / f"{split}.txt", "".join(f"/home/x/data/obj_{split}_data/{name}\n" for name in TRUTH[split]))
    write(root / "obj.names", "\n".join(NAMES) + "\n")
    write(root / "obj.data", "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n")


def voc(root, labels="Annotations/{}", images="JPEGImages/{}", image_sets=True):
    for split, files in TRUTH.items():
        write_images(root / images.format(split), split)
        for name, rows in files.items():
            objects = "".join(
                f"<object>\n<name>{NAMES[c]}</name><part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>\n"
                f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
                for c, x, y, w, h in rows
            )
            wrong = "<filename>other.jpg</filename><size><width>500</width><height>375</height></size>"
            if rows:
                write(
                    root / labels.format(split) / f"{Path(name).stem}.xml",
                    f'<?xml version="1.0"?>\n<annotation>{wrong}\n{objects}</annotation>\n',
                )
        if image_sets:
            write(root / f"ImageSets/Main/{split}.txt", "".join(f"{split}/{Path(name).stem}\n" for name in files))


FORMATS = {
    "official-coco": official_coco,
    "roboflow-coco": lambda root: coco(root, "{}/_annotations.coco.json", "{}", ("train", "valid")),
    "cvat-coco": lambda root: coco(root, "annotations/instances_{}.json", "images/{}", ("Train", "Validation")),
    "renamed-coco": lambda root: coco(root, "cells_{}.json", "{}"),
    "ultralytics": ultralytics,
    "roboflow-yolo": roboflow_yolo,
    "darknet": darknet,
    "voc": lambda root: voc(root / "VOCdevkit/VOC2012"),
    "voc-by-folder": lambda root: voc(root, "{}/annotations", "{}/images", image_sets=False),
    "voc-side-by-side": lambda root: voc(root, "{}", "{}", image_sets=False),
}


def save_oddly(root):
    for path in sorted(root.rglob("*"), reverse=True):
        if path.suffix in (".txt", ".yaml", ".data", ".names", ".xml", ".json"):
            text = path.read_text("utf-8").rstrip("\n")
            if path.suffix == ".txt" and text[0].isdigit():
                styles = [
                    "{:.1f}".format,
                    "{:e}".format,
                    lambda v: f"{v:f}".replace(".", ","),
                    "{:+f}".format,
                    lambda v: f"{v:f}".lstrip("0"),
                ]
                text = "\n".join(
                    "\t ".join(styles[n and 1 + n % 4](float(v)) for n, v in enumerate(row.split())) + " "
                    for row in text.split("\n")
                )
            elif path.suffix in (".txt", ".data"):
                text = text.replace("/", "\\")
            elif path.suffix == ".yaml":
                text = text.replace("\n  ", "\n\t")
            path.write_bytes(f"\n{text}".replace("\n", "\r\n\r\n").encode("utf-8-sig"))
        if path.is_file():
            write(path.with_name(f"._{path.name}"), "\0macOS")
        path.rename(path.with_name(path.name.upper()) if path.is_dir() else path.with_suffix(path.suffix.upper()))


@pytest.mark.parametrize("odd", [False, True], ids=["clean", "odd"])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_boxes(form, odd, cli, tmp_path):
    FORMATS[form](tmp_path / "set")
    if odd:
        save_oddly(tmp_path / "set")
    assert "Left out of" not in cli("shard", "set", "out")
    for split, files in TRUTH.items():
        expected = {
            name: [pytest.approx((NAMES[c], *box), abs=0.01) for c, *box in rows] for name, rows in files.items()
        }
        assert sharded_boxes(tmp_path / "out" / split) == expected
    assert not list(tmp_path.rglob("ran")) and not (tmp_path / "out/test").exists()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("coco", [(64, 551), (206, 1765)]),
        ("bccd", [(205, 2804), (87, 1137)]),
        ("formats/voc", [(6, 100), (6, 108)]),
        ("formats/roboflow-coco", [(3, 45), (2, 13)]),
        ("formats/cvat-darknet", [(8, 17)]),
    ],
)
def test_real_datasets_shard_as_they_lie_and_train(name, counts, cli, tmp_path):
    settings = [*micro_settings(tmp_path, "run")[2:], "train.steps=3", f"data.source={real_data(f'data/{name}')}"]
    assert "Left out of" not in cli("train", "quick", *settings)
    manifests = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("shards/*/*/manifest.json"))]
    assert [(one["images"], one["boxes"]) for one in manifests] == counts
    assert (tmp_path / "run/holdout.json").exists() == (len(counts) == 1)


def test_an_unlisted_test_folder_is_found(cli, tmp_path):
    roboflow_yolo(tmp_path / "set")
    write(tmp_path / "set/data.yaml", f"train: train/images\nval: valid/images\nnames: {NAMES}")
    shutil.copytree(tmp_path / "set/valid", tmp_path / "set/test")
    cli("shard", "set", "out")
    assert sharded_boxes(tmp_path / "out/test") == sharded_boxes(tmp_path / "out/val")


def test_two_readings_are_listed_and_a_label_file_chooses(cli, refused, tmp_path):
    for form in ("official-coco", "ultralytics"):
        FORMATS[form](tmp_path / "set")
    message = refused("shard", "set", "out")
    assert "2 ways" in message and "instances_train2017.json" in message and "cells.yaml" in message
    cli("shard", "set/cells.yaml", "out")
    (tmp_path / "nothing").mkdir()
    assert "no labels that we know" in refused("shard", "nothing", "other")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 100 60 20 20", "100 looks like pixels"),
        ("3 .5 .5 .1 .1", "class 3 is not among the 3"),
        ("0 .5 .5", "3 numbers"),
        ("cat .5 .5 .1 .1", "not a row"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_and_many_fail(row, message, cli, refused, tmp_path):
    ultralytics(tmp_path / "set")
    write(tmp_path / "set/labels/train/b c.txt", f"1 .5 .5 .2 .2\n\n{row}\n")
    assert f"b c.txt, line 3: {message}" in cli("shard", "set", "out").replace("'cat .5 .5 .1 .1' is ", "")
    write(tmp_path / "set/labels/train/b c.txt", f"{row}\n" * 3)
    assert "b c.txt, line 1: " in refused("shard", "set", "other")


def test_labels_in_the_wrong_place_are_not_taken_for_backgrounds(refused, tmp_path):
    ultralytics(tmp_path / "set")
    (tmp_path / "set/labels").rename(tmp_path / "set/boxes")
    assert "no image of the train split has a label file" in refused("shard", "set", "out")


@given(st.text("0123456789 .,;e-+\tnaif#\n", max_size=40))
def test_any_row_gives_a_sound_box_or_a_fault(tmp_path_factory, text):
    root = tmp_path_factory.getbasetemp() / "rows"
    write(root / "data.yaml", "train: images\nnames: [a, b]")
    write(root / "images/a.jpg", "")
    write(root / "labels/a.txt", f"0 .5 .5 .1{text}")
    labels = read_splits(root)[0].labels
    assert labels.bad_labels or labels.images[0].annotations
    assert all(
        a.category_id in (0, 1) and min(a.bbox[2:]) >= 0 and np.abs(a.bbox).max() <= 3
        for a in labels.images[0].annotations
    )


@pytest.mark.parametrize(
    "text",
    [
        "train: images\n",
        "train: {a: b}\nnames: [a]",
        "train: images\nnc: 2\nnames: [a]",
        "train: x\nnames: [a]",
        "train: [",
        "train: images\nnames: [[a]]",
    ],
)
def test_a_bad_description_is_named(text, tmp_path):
    write(tmp_path / "data.yaml", text)
    write(tmp_path / "images/a.jpg", "")
    with pytest.raises(UserError, match=r"data\.yaml"):
        read_splits(tmp_path)


def test_difficult_objects_are_kept_as_crowds(cli, tmp_path):
    voc(tmp_path / "set")
    xml = tmp_path / "set/Annotations/val/0042.xml"
    xml.write_text(xml.read_text().replace("<object>", "<object><difficult>1</difficult>"))
    cli("shard", xml, "out")
    labels = next(sample.labels for sample in ShardSet(Folder(tmp_path / "out/val")) if sample.labels.image_id == 42)
    assert labels.annotations[0].iscrowd and training_boxes(labels, {})[1].tolist() == [CROWD]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
        ("<annotation><object>", "not well-formed"),
        (" " * (2**24 + 1), "over the limit"),
    ],
    ids=["entity", "cut", "huge"],
)
def test_an_image_whose_xml_cannot_be_read_is_left_out(text, message, cli, tmp_path):
    voc(tmp_path / "set")
    write(tmp_path / "set/Annotations/train/b c.xml", text)
    assert message in cli("shard", "set", "out")
    assert "b c.png" not in sharded_boxes(tmp_path / "out/train")


def test_the_report_names_what_was_changed_and_what_is_suspect(cli, tmp_path):
    ultralytics(tmp_path / "set")
    write(tmp_path / "set/labels/train/b c.txt", "0 .95 .5 .2 .2\n0 .5 .5 0 .2")
    write(tmp_path / "set/labels/train/lost.txt", "0 .5 .5 .2 .2")
    shutil.copy(tmp_path / "set/images/train/a.1.jpg", tmp_path / "set/images/val/0042.jpg")
    printed, saved = cli("shard", "set", "out"), (tmp_path / "out/dataset-report.txt").read_text()
    assert saved in printed
    rows = [line.split() for line in saved.splitlines()]
    assert ["train", "4", "1", "4", "0", "1"] in rows and ["007", "2", "2", "1", "1"] in rows
    for line in (
        "lost.txt: has no image",
        "b c.png: box [170.0, 48.0, 210.0, 72.0] is clipped",
        "b c.png: box [100.0, 48.0, 100.0, 72.0] has no area",
        "images/val/0042.jpg = images/train/a.1.jpg",
        "no training box (1):\n  no",
        "Mean best IoU",
    ):
        assert line in saved
    assert Image.open(tmp_path / "out/dataset-samples.jpg").size == (4 * 400 + 3 * 4, 300)  # four tiles and their gaps


def test_too_many_boxes_leave_the_image_out(cli, tmp_path):
    ultralytics(tmp_path / "set")
    write(tmp_path / "set/labels/train/b c.txt", "0 .5 .5 .2 .2\n" * 10_001)
    assert "10,001 boxes, over the limit" in cli("shard", "set", "out")

"""Datasets as labelling tools write them. Every image is 200x100, with the same bolt and the same nut."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.data.sources.recognise import read_splits
from pipeline.errors import UserError
from support import micro_settings, real_data, result_of, sharded_boxes

BOXES = [("bolt", 20, 10, 60, 40), ("nut", 120, 50, 50, 30)]
ROWS = "0 0.25 0.3 0.3 0.4\n1 0.725 0.65 0.25 0.3\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8")


def images(folder, count=6, prefix="t", labels=None, text=ROWS, suffix=".txt"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.new("RGB", (200, 100), (number * 9, len(str(folder)), ord(prefix))).save(f"{folder}/{prefix}{number}.jpg")
        if labels:
            write(f"{labels}/{prefix}{number}{suffix}", text)


def coco(path, bboxes, count=6, prefix="t", **more):
    write(
        path,
        {
            "images": [{"id": n, "file_name": f"{prefix}{n}.jpg", "width": 200, "height": 100} for n in range(count)],
            "annotations": [
                {"image_id": n, "category_id": kind, **(box if isinstance(box, dict) else {"bbox": box})}
                for n in range(count)
                for kind, box in enumerate(bboxes, 1)
            ],
            "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "nut"}],
        }
        | more,
    )


def assert_read(counts, boxes=BOXES):
    assert {path.parent.name for path in Path("out").glob("*/manifest.json")} == counts.keys()
    for split, count in counts.items():
        assert list(sharded_boxes(f"out/{split}").values()) == [[pytest.approx(box, abs=0.01) for box in boxes]] * count


@pytest.mark.parametrize(
    ("name", "counts", "said"),
    [
        ("path-names-v2", {"train": 6}, "v2/images/train"),
        ("paddle-lists", {"train": 6, "val": 4}, ""),
        ("box-and-landmarks", {"train": 6}, "landmarks after it are passed over"),
        ("fractional-boxes", {"train": 6}, "in fractions of the image"),
        ("cvat-rotated", {"train": 6}, "12 boxes have a rotation"),
        ("label-studio-yolo", {"train": 6}, ""),
        ("label-studio-coco", {"train": 6}, "paired by their base names"),
        ("fiftyone-voc", {"train": 6}, ""),
        ("score-column", {"train": 6}, "taken for a score"),
        ("null-category", {"train": 12}, "its category_id null"),
        ("jfif-and-avif", {"train": 14}, ""),
        ("thermal", {"train": 6}, ""),
        ("transparent", {"train": 6}, ""),
    ],
)
def test_exports_that_are_read(name, counts, said, cli):
    assert said in cli("shard", real_data(f"data/exports/{name}"), "out")
    assert_read(counts)


def test_xml_is_read_in_the_encoding_that_it_declares(cli):
    cli("shard", real_data("data/exports/voc-gb2312"), "out")
    assert_read({"train": 6}, [("螺栓", *BOXES[0][1:]), ("螺母", *BOXES[1][1:])])


def test_a_missing_validation_folder_is_never_the_training_one(refused):
    assert "/mnt/benchmark/train/images is not there" in refused(
        "shard", real_data("data/exports/val-not-mounted"), "out"
    )


def test_masks_that_are_marked_as_crowds_are_refused_with_a_remedy_that_works(cli, refused):
    shutil.copytree(real_data("data/exports/cvat-masks"), "it's here")
    message = refused("shard", "it's here", "out")
    assert "iscrowd=1" in message
    subprocess.run(message.splitlines()[-1], shell=True, check=True)
    cli("shard", "it's here", "out")
    assert_read({"train": 6})


def test_validation_may_lack_a_class(cli, tmp_path):
    source = f"data.source={real_data('data/exports/val-lacks-a-class')}"
    cli("train", "quick", *micro_settings(tmp_path, "run")[2:], source)
    assert "Only the model has 1 classes (nut)" in cli("eval", "run")
    result = result_of(tmp_path / "run", 12)
    assert result["per_class"]["nut"] is None and result["per_class"]["bolt"] is not None and result["images"] == 6


def label_img():
    images("set/photos", labels="set/labels")
    write("set/labels/classes.txt", "bolt\nnut\n")
    return {"train": 6}


def roboflow_darknet():
    for split, count in (("train", 6), ("valid", 3), ("test", 2)):
        images(f"set/{split}", count, labels=f"set/{split}")
        write(f"set/{split}/_darknet.labels", "bolt\nnut")
    write("set/README.roboflow.txt", "Exported")
    return {"train": 6, "val": 3, "test": 2}


def labelme():
    shapes = [
        {"label": "bolt", "points": [[80, 50], [20, 10]], "group_id": None, "shape_type": "rectangle"},
        {"label": "nut", "points": [[120, 50], [130, 50], [125, 60]], "group_id": 1, "shape_type": "polygon"},
        {"label": "nut", "points": [[150, 80], [170, 80], [160, 70]], "group_id": 1, "shape_type": "polygon"},
        {"label": "tip", "points": [[5, 5]], "shape_type": "point"},
    ]
    content = {"version": "5.5.0", "shapes": shapes, "imagePath": "..\\x.jpg", "imageHeight": 100, "imageWidth": 200}
    images("set", labels="set", text=content, suffix=".json")
    write("set/t3.json", json.dumps(content).replace('"bolt"', '" BOLT"'))
    return {"train": 6}


def cvat_project():
    shapes = [
        '<box label="bolt" xtl="30" ytl="0" xbr="70" ybr="60" rotation="90"/>'
        '<polygon label="nut" points="120,50;170,60;130,80"/>',
        '<ellipse label="bolt" cx="50" cy="30" rx="30" ry="20"/>'
        '<mask label="nut" left="120" top="50" width="50" height="30"/><tag label="day"/>',
    ]
    listed = "".join(f"<label><name>{name}</name></label>" for name in ("bolt", "nut"))
    entries = ""
    for subset, prefix in (("Train", "t"), ("extra", "e"), ("Validation", "t")):
        images(f"set/images/{subset}", 2, prefix)
        for number, drawn in enumerate(shapes):
            entries += f'<image name="{prefix}{number}.jpg" subset="{subset}" width="200" height="100">{drawn}</image>'
    write(
        "set/annotations.xml",
        f"<annotations><meta><project><labels>{listed}</labels></project></meta>{entries}</annotations>",
    )
    return {"train": 4, "val": 2}


def ultralytics_pose():
    images("set/images/train", labels="set/labels/train", text=ROWS.replace("\n", " 0.3 0.3 2 0 0 0\n"))
    write("set/data.yaml", "train: images/train\nval: images/train\nnames: [bolt, nut]")
    return {"train": 6}


def only_a_val_key():
    images("set/images/val", labels="set/labels/val")
    write("set/data.yaml", "val: images/val\nnames: [bolt, nut]")
    return {"val": 6}


def a_val_folder_that_is_not_listed():
    for split in ("train", "val"):
        images(f"set/images/{split}", labels=f"set/labels/{split}")
    write("set/data.yaml", "train: images/train\nnames: [bolt, nut]")
    return {"train": 6, "val": 6}


def coco_with_corners():
    images("set")
    coco("set/train.json", [[20, 10, 80, 50], [120, 50, 170, 80]])
    coco("set/val.json", [{"bbox": [20, 10, 80, 50], "area": 2400}, {"bbox": [120, 50, 170, 80], "area": 1500}], 1)
    return {"train": 6, "val": 1}


def roboflow_coco():
    images("set/train")
    kinds = [("parts", "none"), ("bolt", "parts"), ("nut\xa0", "parts")]
    categories = [{"id": n, "name": name, "supercategory": above} for n, (name, above) in enumerate(kinds)]
    coco(
        "set/train/_annotations.coco.json", [{"bbox": box[1:], "iscrowd": 0.0} for box in BOXES], categories=categories
    )
    return {"train": 6}


@pytest.mark.parametrize(
    "layout",
    [
        *(label_img, roboflow_darknet, labelme, cvat_project, ultralytics_pose, only_a_val_key),
        *(a_val_folder_that_is_not_listed, coco_with_corners, roboflow_coco),
    ],
)
def test_layouts_from_the_tools_own_descriptions(layout, cli):
    counts = layout()
    printed = cli("shard", "set", "out")
    assert_read(counts)
    assert "Left out of" not in printed and "Not used" not in printed
    assert all(f"{split}: {count} images in " in printed for split, count in counts.items())
    assert json.loads(next(Path("out").glob("*/manifest.json")).read_text())["classes"] == ["bolt", "nut"]


def test_a_count_of_classes_serves_without_names(cli):
    images("set/images", labels="set/labels")
    write("set/data.yaml", "train: images\nnc: 2")
    cli("shard", "set", "out")
    assert_read({"train": 6}, [(str(index), *box[1:]) for index, box in enumerate(BOXES)])


def test_a_no_break_space_makes_no_second_class():
    images("set/images", labels="set/labels")
    write("set/classes.txt", "hex nut\nhex\xa0nut")
    (split,) = read_splits(Path("set"))
    assert split.labels.classes == ["hex nut"] and [box.category_id for box in split.labels.images[0].annotations] == [
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("train: [/a/train/images, /b/train/images]", "is what /a/train/images names too"),
        ("train: train\nval: train/images", "among the train images too"),
        ("train: train/images\nval: ./train/../train/images/", "among the"),
        ("train: ../train/images", "both are there"),
        ("train: train.txt", "is what /a/train/images/t0.jpg names too"),
    ],
)
def test_paths_that_could_lead_to_the_wrong_images_are_refused(paths, message, refused):
    for root in ("set", "."):
        images(f"{root}/train/images", labels=f"{root}/train/labels")
    write("set/train.txt", "/a/train/images/t0.jpg\n/b/train/images/t0.jpg")
    write("set/data.yaml", f"{paths}\nnames: [bolt, nut]")
    assert message in refused("shard", "set", "out")


def test_labels_that_no_split_takes_are_named(cli, tmp_path):
    roboflow_darknet()
    images("set/week 2", 4, "w", labels="set/week 2")
    coco("set/old/labels.json", [box[1:] for box in BOXES])
    printed = cli("train", "quick", *micro_settings(tmp_path, "run")[2:], "data.source=set", "train.steps=1")
    for line in ("4 images in set/week 2 seem to have labels", "set/old/labels.json seems to", "test split's 2 images"):
        assert line in printed


@pytest.mark.parametrize(
    ("bboxes", "message"),
    [
        ([[0.3, 0.3, 0.1, 0.1], [0.5, 0.5, 0.2, 0.2]], "several readings fit"),
        ([[200, 100, 600, 400], [1200, 500, 500, 300]], "no one reading fits"),
    ],
)
def test_boxes_that_fit_no_reading_or_several_are_refused(bboxes, message, refused):
    images("set")
    coco("set/train.json", bboxes)
    assert message in refused("shard", "set", "out")


@given(st.integers(0, 999), st.sampled_from([3, 4, 12]))
def test_polygons_are_never_taken_for_landmarks(tmp_path_factory, seed, corners):
    rng, root = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "polygons"
    turns = np.sort(rng.uniform(0, 2 * np.pi, (30, corners, 1)), axis=1) + rng.uniform(0, 7, (30, 1, 1))
    radii = rng.uniform(0.01, rng.uniform(0.02, 0.3), (30, 1, 2))
    polygons = rng.uniform(0.3, 0.7, (30, 1, 2)) + radii * np.concatenate([np.cos(turns), np.sin(turns)], axis=2)
    write(root / "data.yaml", "train: images\nnc: 1")
    write(root / "images/a.jpg", "")
    write(root / "labels/a.txt", "".join(f"0 {' '.join(map(str, polygon.ravel()))}\n" for polygon in polygons))
    found = [label.bbox[:2] for label in read_splits(root)[0].labels.images[0].annotations]
    np.testing.assert_allclose(found, polygons.min(axis=1))


def test_the_advice_to_name_the_images_works(cli, refused):
    coco("labels/deep/train.json", [box[1:] for box in BOXES])
    images("elsewhere/upload/3")
    assert "--images DIR" in refused("shard", "labels/deep", "out")
    cli("shard", "labels/deep", "out", "--images", "elsewhere")
    assert_read({"train": 6})
    images("elsewhere/upload/4")
    with pytest.raises(UserError, match="each under a name of its own"):
        read_splits(Path("labels/deep"), Path("elsewhere"))

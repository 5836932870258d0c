"""What helps to decide: wrong labels, the interval of AP, and results from other detectors."""

import copy
import csv
import json

import numpy as np
import pytest

from pipeline.data.records import Annotation, ImageLabels, LabelSet
from pipeline.evaluation.bootstrap import ap_interval
from pipeline.evaluation.scene import Detection, Scene
from pipeline.evaluation.scoring import score_scene
from support import real_data


def test_the_labels_that_were_spoiled_come_first(model, dataset, edit_labels, cli, tmp_path):
    def spoil(labels):
        boxes = labels["annotations"]
        boxes[10]["category_id"] = boxes[10]["category_id"] % 3 + 1
        boxes[50]["bbox"][1] += boxes[50]["bbox"][3] * (0.5 if boxes[50]["bbox"][1] < 50 else -0.5)
        faults.update({("misnamed", boxes[10]["image_id"]), ("misplaced", boxes[50]["image_id"])})
        faults.add(("missing", boxes.pop(90)["image_id"]))
        for image in labels["images"]:
            image["file_name"] = (
                (dataset / "train" / image["file_name"]).rename(dataset / f"train/={image['file_name']}").name
            )

    faults = set()
    edit_labels(spoil)
    assert "labels to check" in cli("eval", model, "--data", dataset, "--split=train", "--out", "out")
    with (tmp_path / "out/label-review.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert faults <= {(row["fault"], int(row["image_id"])) for row in rows[:5]}
    assert rows[0]["file_name"].startswith("'=0") and (tmp_path / "out" / rows[0]["picture"]).is_file()
    assert "Labels to check" in (tmp_path / "out/report.html").read_text()


def noisy_scene(images, rng):
    labels, found = [], []
    for number in range(images):
        boxes = [Annotation(None, kind, (50.0 * kind, 10, 30, 30), 900, 0) for kind in (1, 2)]
        labels.append(ImageLabels(number, "", 200, 100, boxes))
        for box in boxes * 2:
            found.append(Detection(number, box.category_id, tuple(box.bbox + rng.normal(0, 2.5, 4)), rng.random()))
    return Scene.of(LabelSet("", ["a", "b"], [1, 2], labels), found)


@pytest.mark.parametrize("most_images", [1000, 30])
def test_the_interval_is_as_wide_as_the_spread_over_fresh_images(most_images, monkeypatch):
    monkeypatch.setattr("pipeline.evaluation.bootstrap._MOST_IMAGES", most_images)
    rng = np.random.default_rng(0)
    scenes = [noisy_scene(100, rng) for _ in range(60)]
    aps = [score_scene(scene)["AP"] for scene in scenes]
    intervals = np.array([ap_interval(scene, ap, 100) for scene, ap in zip(scenes[:8], aps, strict=False)])
    assert np.diff(intervals).mean() == pytest.approx(2 * 1.96 * np.std(aps), rel=0.25)
    assert (intervals[:, 0] < aps[:8]).all() and (aps[:8] < intervals[:, 1]).all()


def test_results_may_name_images_by_their_stems(cli):
    folder = real_data("data/exports/stems-as-ids")
    assert json.loads(cli("score", folder / "labels.json", folder / "results.json", "--json"))["AP"] == pytest.approx(1)


def test_results_are_scored_as_detectors_write_them(scenes, cli, tmp_path):
    labels = json.loads((scenes / "annotations/instances_val.json").read_text())
    rows = [box | {"score": 0.9} for box in labels["annotations"]]
    whole = copy.deepcopy(labels) | {"annotations": rows}
    by_number = [row | {"file_name": f"{row['image_id']:06d}.jpg"} for row in rows]
    # The labels' ids are now those of other images and classes.
    for image in labels["images"]:
        image["id"] = 22 - image["id"]
    for box in labels["annotations"]:
        box.update(image_id=22 - box["image_id"])
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    renumbered = copy.deepcopy(whole)
    for entry, key in [(kind, "id") for kind in renumbered["categories"]] + [
        (row, "category_id") for row in renumbered["annotations"]
    ]:
        entry[key] = 4 - entry[key]
    for results in (whole, renumbered, by_number):
        (tmp_path / "results.json").write_text(json.dumps(results))
        assert json.loads(cli("score", "labels.json", "results.json", "--json"))["AP"] == pytest.approx(1)


def test_our_own_predictions_score_as_evaluation_does(model, scenes, shards, cli, tmp_path):
    cli("predict", model, scenes / "val", "--out", "found", "--conf=0.001", "--max-detections=100", "--no-draw")
    assert [path.name for path in (tmp_path / "found").iterdir()] == ["detections.json"]
    cli("eval", model, "--data", shards, "--out", "out")
    scored = json.loads(cli("score", scenes / "annotations/instances_val.json", "found/detections.json", "--json"))
    assert scored["AP"] == pytest.approx(json.loads((tmp_path / "out/metrics.json").read_text())["AP"], abs=1e-6)

import json
from pathlib import Path

import numpy as np
import pytest

from pipeline.data.records import Annotation, ImageLabels, LabelSet
from pipeline.evaluation import scene
from pipeline.evaluation.scene import Detection, Scene
from pipeline.evaluation.scoring import score_scene
from support import real_data

SCORERS = ["hotcoco", "pycocotools"]


def labelled(per_image, images=1):
    """Ids that trip the libraries: text for images, and 0 for a category and an annotation."""
    rng = np.random.default_rng(0)

    def label(n):
        side = float(rng.integers(8, 120))
        return Annotation(n, int(rng.choice([0, 7])), (n % 20 * 130.0, n // 20 * 130.0, side, side), side * side, 0)

    labels = [ImageLabels(f"im{image}", "", 0, 0, [label(n) for n in range(per_image)]) for image in range(images)]
    return LabelSet(Path("labels.json"), ["[b]a", "b", "unseen"], [0, 7, 9], labels)


def score_detections(truth, detections, *options, **named):
    return score_scene(Scene.of(truth, detections), *options, **named)


def perfect(truth):
    return [Detection(image.image_id, a.category_id, a.bbox, 0.9) for image in truth.images for a in image.annotations]


@pytest.mark.parametrize("scorer", SCORERS)
def test_the_reference_figures(scorer, cli):
    files = [real_data(f"reference/instances_val2014_{name}.json") for name in ("100", "fakebbox100_results")]
    figures = list(json.loads(cli("score", *files, "--json", "--scorer", scorer)).values())[:12]
    expected = [0.5046, 0.6970, 0.5730, 0.5856, 0.5194, 0.5014, 0.3868, 0.5937, 0.5954, 0.6398, 0.5664, 0.5643]
    assert figures == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_scorers_agree_with_noise_ties_and_crowds(seed, monkeypatch):
    monkeypatch.setattr(scene, "_CHUNK_BOXES", 100)
    rng, truth = np.random.default_rng(seed), labelled(12, images=15)
    for image in truth.images[::3]:
        image.annotations[0].iscrowd = 1
    noisy = [
        Detection(
            found.image_id,
            int(rng.choice([found.category_id] * 4 + [0, 9])),
            tuple(found.bbox + rng.normal(0, 1.5, 4)),
            round(rng.random(), 1),
        )
        for found in perfect(truth) * 2
    ]
    fast, reference = (score_detections(truth, noisy, scorer) for scorer in SCORERS)
    assert fast.pop("per_class") == pytest.approx(reference.pop("per_class"), abs=1e-12)
    assert fast == pytest.approx(reference, abs=1e-12) and 0.1 < fast["AP"] < 0.9


@pytest.mark.parametrize("scorer", SCORERS)
def test_the_truth_scores_one_and_nothing_scores_zero(scorer):
    truth = labelled(5)
    assert score_detections(truth, perfect(truth), scorer)["per_class"] == pytest.approx(
        {"[b]a": 1, "b": 1, "unseen": None}
    )
    assert score_detections(truth, [], scorer)["AP"] == 0
    assert score_detections(labelled(0), perfect(truth), scorer)["AP"] is None


@pytest.mark.parametrize("scorer", SCORERS)
def test_a_dense_image_raises_the_limit_unless_one_is_given(scorer):
    truth = labelled(300)
    assert score_detections(truth, perfect(truth), scorer, max_detections=100)["AP"] < 0.8
    assert score_detections(truth, perfect(truth), scorer)["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"image_id": 999, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]', "image_id 999"),
        ('[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}]', "missing required field `score`"),
        ('[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": "nan"}]', "not a finite number"),
        ('[{"image_id": 1, "category_id": 0, "bbox": [0, 0, 1, 1], "score": 1}]', "look like class indices"),
        ("{}", "is not a COCO results file"),
    ],
)
def test_bad_results_are_refused(content, message, scenes, refused, tmp_path):
    (tmp_path / "results.json").write_text(content)
    assert message in refused("score", scenes / "annotations/instances_val.json", "results.json")


def test_the_table_shows_names_as_text(edit_labels, cli, tmp_path):
    labels = edit_labels(lambda labels: labels["categories"].append({"id": 8, "name": "[/bold] :smile:"}))
    (tmp_path / "results.json").write_text("[]")
    assert ["[/bold]", ":smile:", "absent"] in [
        line.split() for line in cli("score", labels, "results.json").splitlines()
    ]

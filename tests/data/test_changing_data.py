"""Several datasets in one run, and classes that are selected, renamed or merged."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import pipeline
from pipeline.config.load import as_overrides, load_config
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.store.model_card import read_header
from support import micro_settings, result_of


def boxes_by_name(shards):
    names = dict(zip(shards.manifest.category_ids, shards.manifest.classes, strict=True))
    return Counter(names[label.category_id] for sample in shards for label in sample.labels.annotations)


def planned(*settings):
    return plan_run(load_config("quick", [*micro_settings(Path(), "run")[2:], *settings]), "quick", Machine())


@pytest.fixture
def week_2(scenes, tmp_path):
    """In another format, with one known class under another spelling, and a new one."""
    folder = shutil.copytree(scenes / "val", tmp_path / "week 2")
    for image in folder.glob("*.jpg"):
        image.with_suffix(".txt").write_text("0 .5 .5 .2 .2\n1 .2 .2 .2 .2\n1 .7 .7 .2 .2")
    (folder / "classes.txt").write_text("star\nSquare")
    return folder


def test_datasets_of_any_formats_are_joined_by_class_name(scenes, week_2):
    alone, joined = planned(f"data.source={scenes}"), planned(*as_overrides({"data.source": [scenes, week_2]}))
    assert joined.card.classes == ["circle", "square", "triangle", "star"] and len(joined.train) == 131 + 21
    assert boxes_by_name(joined.train) == boxes_by_name(alone.train) + Counter(star=21, square=42)
    assert boxes_by_name(joined.val) == boxes_by_name(alone.val)
    added = next(sample.labels for sample in joined.train if sample.labels.file_name == "week-2/000001.jpg")
    assert added.annotations[0].bbox == (64, 51.2, 32, 25.6)


def test_mistakes_in_a_list_of_datasets_are_named(scenes, shards, week_2, refused):
    def message(*sources):
        return refused("train", "quick", f"data.source=[{','.join(map(str, sources))}]")

    assert "no file or folder nowhere" in message(scenes, "nowhere")
    assert "twice" in message(scenes, scenes) and "cannot be joined" in message(week_2, shards)
    (week_2 / "data.yaml").write_text("train: .\nnc: 2")
    assert "no class names" in message(scenes, week_2)


def test_classes_are_selected_and_merged_without_sharding_again(shards):
    every = boxes_by_name(planned(f"data.source={shards}").train)
    selected = planned(f"data.source={shards}", "data.classes=[triangle]")
    assert boxes_by_name(selected.train) == {"triangle": every["triangle"]} and selected.card.category_ids == [3]
    assert len(selected.train.box_sizes()) == every["triangle"]
    merged = planned(f"data.source={shards}", "data.classes={square: edgy, triangle: edgy, circle: 007}")
    assert boxes_by_name(merged.train) == {"007": every["circle"], "edgy": every["square"] + every["triangle"]}
    assert merged.inputs != selected.inputs


def test_a_run_on_merged_classes_resumes_and_is_scored(shards, cli, refused, tmp_path):
    classes = "{square: edgy, triangle: edgy}"
    cli("train", "quick", *micro_settings(shards, "run", f"data.classes={classes}"))
    assert "already" in cli("train", "run/config.yaml")
    cli("eval", "run")
    assert (
        list(result_of(tmp_path / "run", 12)["per_class"])
        == read_header(tmp_path / "run/models/last.safetensors").card.classes
        == ["edgy"]
    )
    assert "--classes" in refused("eval", "run/models/last.safetensors", "--data", shards)
    cli("eval", "run/models/last.safetensors", "--data", shards, "--classes", classes, "--out", "out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["AP"] == result_of(tmp_path / "run", 12)["AP"]
    assert "Did you mean square?" in refused("train", "quick", *micro_settings(shards, "other", "data.classes=[sqare]"))


def test_a_model_is_scored_on_the_classes_that_it_shares(model, shards, dataset, edit_labels):
    whole = pipeline.evaluate(model, shards)
    edit_labels(lambda labels: labels["categories"][0].update(name="disc"), "val")
    result = pipeline.evaluate(model, dataset)
    assert (result["only_in_model"], result["only_in_data"]) == (["circle"], ["disc"])
    assert result["per_class"] == pytest.approx(whole["per_class"] | {"circle": None}, abs=0.005)
    assert result["AP"] == pytest.approx((result["per_class"]["square"] + result["per_class"]["triangle"]) / 2)

import json
import shutil
import sys

import pytest

from pipeline.store.model_card import read_header
from support import run


@pytest.fixture
def run_dir(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_each_model_is_scored_once_and_the_best_is_kept(run_dir, cli):
    shutil.copy(run_dir / "models/step-200.safetensors", run_dir / "models/step-500.safetensors")
    assert cli("eval", run_dir).count("on 21 images") == 3
    assert metrics(run_dir / "eval/step-400")["AP50"] > 0.5
    assert read_header(run_dir / "models/best.safetensors") == read_header(run_dir / "models/step-400.safetensors")
    again = run([sys.executable, "-X", "importtime", "-m", "pipeline", "eval", run_dir])
    assert "on 21 images" not in again.stdout and "Best: AP" in again.stdout and " torch\n" not in again.stderr


def test_a_result_is_void_once_its_model_or_thresholds_change(run_dir, cli):
    cli("eval", run_dir)
    shutil.copy(run_dir / "models/step-400.safetensors", run_dir / "models/step-200.safetensors")
    assert cli("eval", run_dir).count("on 21 images") == 1
    assert metrics(run_dir / "eval/step-200") == metrics(run_dir / "eval/step-400")
    assert cli("eval", run_dir, "--iou", "0.7").count("on 21 images") == 2


def test_a_damaged_model_is_named_and_the_others_are_scored(run_dir, refused):
    (run_dir / "models/step-200.safetensors").write_text("oops")
    assert "step-200.safetensors is damaged" in refused("eval", run_dir)
    assert metrics(run_dir / "eval/step-400")["AP"] > 0


def test_results_carry_the_datasets_own_ids_and_score_the_same_again(
    model, dataset, edit_labels, shards, cli, tmp_path
):
    def renumber(labels):
        for rows, key in (("categories", "id"), ("annotations", "category_id")):
            for row in labels[rows]:
                row[key] = {1: 40, 2: 0, 3: 7}[row[key]]
        for rows, key in (("images", "id"), ("annotations", "image_id")):
            for row in labels[rows]:
                row[key] = f"frame-{row[key]:02}"

    labels = edit_labels(renumber, "val")
    cli("shard", labels, "renumbered")
    shutil.rmtree(dataset / "val")
    cli("eval", model, "--data", "renumbered/val", "--out", "odd", "--precision", "fp32", "--batch-size", "5")
    cli("eval", model, "--data", shards / "val", "--out", "plain", "--precision", "fp32", "--scorer", "pycocotools")
    assert metrics(tmp_path / "odd")["per_class"] == pytest.approx(metrics(tmp_path / "plain")["per_class"], abs=1e-6)
    scored = json.loads(cli("score", labels, "odd/detections.json", "--json"))
    assert scored.items() <= metrics(tmp_path / "odd").items()


def test_a_dataset_with_other_classes_is_refused(model, edit_labels, cli, refused, tmp_path):
    cli("shard", edit_labels(lambda labels: labels["categories"].append({"id": 9, "name": "star"}), "val"), "other")
    assert "neither by name nor by order" in refused("eval", model, "--data", "other/val", "--out", "out")
    assert not (tmp_path / "out").exists()


def test_mistakes_are_named(model, shards, refused):
    assert "no such run folder" in refused("eval", "nowhere")
    assert "not a run" in refused("eval", ".")
    assert "--data SHARDS" in refused("eval", model)
    assert "Name one split" in refused("eval", model, "--data", shards, "--out", "out")
    assert "from 0 to 1" in refused("eval", model, "--data", shards / "val", "--out", "out", "--conf", "25")
    assert "not a device" in refused("eval", model, "--data", shards / "val", "--out", "out", "--device", "gpu")

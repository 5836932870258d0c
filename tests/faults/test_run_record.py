"""Nothing that a user does by default harms what a run has recorded."""

import json
import os
import shutil
import sys

import pytest
import yaml

from support import MICRO_CFG, ROOT, YOLOV3, assert_same_weights, micro_settings, result_of, run

PLANTED = "open('planted', 'w').close()"


def contents(folder, *patterns):
    return {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}


def test_a_run_without_its_checkpoints_is_not_trained_over(run_dir, cli, refused):
    cli("eval", run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    before = contents(run_dir, "models/*", "metrics.jsonl", "eval/*/*.json")
    assert "already" in cli("train", run_dir / "config.yaml", f"run.dir={run_dir}")
    assert contents(run_dir, "models/*", "metrics.jsonl", "eval/*/*.json") == before
    (run_dir / "models/step-400.safetensors").unlink()
    assert "no checkpoint left" in refused("train", run_dir / "config.yaml", f"run.dir={run_dir}")


def test_other_settings_get_results_of_their_own(run_dir, cli):
    cli("eval", run_dir)
    own = "models/best*", "report.html", "eval/step-*/*.json"
    before, first = contents(run_dir, *own), result_of(run_dir, 400)
    cli("eval", run_dir, "--conf=0.5")
    assert contents(run_dir, *own) == before
    assert cli("eval", run_dir, "--precision=fp32").count("on 21 images") == 2
    assert json.loads((run_dir / "eval/precision=fp32/step-400/metrics.json").read_text())["dtype"] == "fp32"
    assert "on 21 images" not in cli("eval", run_dir, "--conf=0.5") + cli("eval", run_dir, "--conf=0.001")
    assert contents(run_dir, *own) == before

    cli("train", run_dir / "config.yaml", "eval.iou=0.7")
    cli("eval", run_dir)
    assert result_of(run_dir, 400)["iou"] == 0.7
    assert json.loads((run_dir / "eval/iou=0.45/step-400/metrics.json").read_text()) == first


def test_each_stretch_of_steps_keeps_its_code_version(shards, cli, tmp_path):
    def provenance():
        return yaml.safe_load((tmp_path / "run/config.yaml").read_text())["provenance"]

    train = ["train", "quick", *micro_settings(shards, "run", "checkpoint.every_steps=6")]
    cli(*train)
    first, edited = provenance(), shutil.copytree(ROOT / "pipeline", tmp_path / "edited/pipeline")
    (edited / "errors.py").write_text((edited / "errors.py").read_text() + "\n")
    with_edit = os.environ | {"PYTHONPATH": str(edited.parent)}
    done = run([*YOLOV3, *train], env=with_edit)
    assert provenance() == first and f"trained with other code: code {first['code']} ->" in done.stderr
    shutil.rmtree(tmp_path / "run/checkpoints/step-12")
    assert "The steps after 6 are trained with other code" in run([*YOLOV3, *train], env=with_edit).stderr
    (later,) = provenance()["later_code"]
    assert later["after_step"] == 6 and later["code"] != provenance()["code"] == first["code"]


@pytest.mark.parametrize(("key", "name"), [("model.weights", "start.safetensors"), ("model.name", "mine.cfg")])
def test_a_run_resumes_without_the_file_that_it_started_from(key, name, model, shards, cli, tmp_path):
    shutil.copy(model if key == "model.weights" else MICRO_CFG, name)
    train = ["train", "quick", *micro_settings(shards, "", f"{key}={name}", "checkpoint.every_steps=6")]
    cli(*train)
    (folder,) = (tmp_path / "runs").iterdir()
    shutil.copytree(folder, tmp_path / "unbroken")
    (tmp_path / name).unlink()
    for command in (train, ["train", folder / "config.yaml"]):
        shutil.rmtree(folder / "checkpoints/step-12")
        assert "Resuming from step 6" in cli(*command)
        assert_same_weights(tmp_path / "unbroken", folder)
    assert "no such" in cli(*train, "optimizer.lr=0.1", status=1)


def test_a_run_is_evaluated_and_resumed_after_its_project_is_renamed(scenes, shards, cli, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    cli("train", "quick", f"data.source={scenes}", *micro_settings(shards, "runs/a", "checkpoint.every_steps=6")[2:])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").rename("renamed")
    assert "on 21 images" in cli("eval", "renamed/runs/a")
    shutil.rmtree("renamed/runs/a/checkpoints/step-12")
    assert "Resuming from step 6" in cli("train", "renamed/runs/a/config.yaml")


def test_a_new_source_is_never_passed_over(run_dir, dataset, edit_labels, cli, refused, tmp_path):
    edit_labels(lambda labels: labels["annotations"].pop())
    new = f"data.source={dataset}"
    assert "data.train: content" in refused("train", run_dir / "config.yaml", f"run.dir={run_dir}", new)
    cli("train", run_dir / "config.yaml", "run.dir=weekly", "train.steps=1", new)
    recorded = yaml.safe_load((tmp_path / "weekly/config.yaml").read_text())["data"]
    assert "/shards/dataset-" in recorded["train"] and "/shards/dataset-" in recorded["val"]


def test_a_checkpoint_holds_no_pickle(trained_run):
    assert {path.suffix for path in trained_run.glob("checkpoints/step-400/*")} == {".safetensors", ".json"}


def test_code_in_a_run_folder_is_not_run_unasked(run_dir, refused, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (run_dir / "theirs.py").write_text(PLANTED)
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    config["augment"]["custom"], config["model"]["plugins"] = "run.theirs:blur", ["run.theirs"]
    (run_dir / "config.yaml").write_text(yaml.safe_dump(config))
    assert "--plugin run.theirs" in refused("train", "run/config.yaml")
    cli("eval", "run")
    assert not (tmp_path / "planted").exists()


def test_a_finished_run_holds_each_model_once_and_one_checkpoint(shards, cli, tmp_path):
    settings = [setting for setting in micro_settings(shards, "run") if "checkpoint.keep" not in setting]
    cli("train", "quick", *settings, "checkpoint.every_steps=4")
    cli("eval", "run")
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-12"]
    assert [path.stat().st_nlink for path in tmp_path.glob("run/models/*")] == [3] * 3

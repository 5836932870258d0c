import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import yaml

from pipeline.tracking.metrics_log import read_rows
from support import ROOT, YOLOV3, logged_steps, micro_settings, result_of, run


@pytest.fixture
def logged_out(tmp_path):
    """No account, and a server address on loopback where nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
        yield environment | {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}


def segments(run_dir, environment):
    """W&B's own reading of each offline run, oldest first: its description, its history and all its text."""
    found = []
    for folder in sorted(run_dir.glob("wandb/offline-run-*")):
        printed = run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder], env=environment).stdout
        records = [json.loads(line) for line in printed.splitlines()]
        history = [record["history"]["item"] for record in records if "history" in record]
        found.append((next(record["run"] for record in records if "run" in record), history, printed))
    return found


def test_a_resumed_run_and_its_evaluator_are_recorded_offline(shards, logged_out, tmp_path):
    tracking = ["tracking.mode=auto", "tracking.project=cells", "tracking.name=007", "tracking.tags=[a,b]"]
    steps = ["train.steps=300", "tracking.every_steps=50", "checkpoint.every_steps=200", "eval.every_steps=100"]
    train = [*YOLOV3, "train", "quick", *micro_settings(shards, "run", *tracking, *steps, "optimizer.lr=0.01")]
    environment, run_dir = logged_out | {"MY_TOKEN": "hunter2hunter2"}, tmp_path / "run"
    with subprocess.Popen([*YOLOV3, "eval", "run", "--watch"], env=environment) as watcher:
        run(train, env=environment)
    assert watcher.returncode == 0
    first_rows = read_rows(run_dir / "metrics.jsonl")
    shutil.rmtree(run_dir / "checkpoints/step-300")
    results = {step: result_of(run_dir, step) for step in (100, 200, 300)}
    assert "Resuming from step 200" in run(train, env=environment).stdout

    recorded = segments(run_dir, logged_out)
    (described, before, text), (resumed, after, _) = (found for found in recorded if found[0]["job_type"] == "train")
    assert (described["project"], described["display_name"], described["tags"]) == ("cells", "007", ["a", "b"])
    assert resumed["run_id"] == described["run_id"]
    rows = first_rows + read_rows(run_dir / "metrics.jsonl")[4:]
    assert [{key: logged[key] for key in rows[0]} for logged in before + after] == rows and len(rows) == 8
    provenance = yaml.safe_load((run_dir / "config.yaml").read_text())["provenance"]
    assert provenance["code"] in text and provenance["inputs"]["data.train"] in text

    evaluations = [found for found in recorded if found[0]["job_type"] == "eval"]
    assert {(found["run_id"], found["run_group"]) for found, _, _ in evaluations} == {
        (described["run_id"] + "-eval", described["run_group"])
    }
    history = [logged for _, rows, _ in evaluations for logged in rows]
    assert {logged["step"]: logged["AP"] for logged in history if "AP" in logged} == {
        step: result["AP"] for step, result in results.items()
    }
    everything = "".join(text for _, _, text in recorded)
    assert "per_class" in everything and "precision_recall_table" in everything
    assert not any(private in everything for private in ("hunter2", "worst_images", "model.safetensors"))
    assert not list(run_dir.glob("wandb/**/*.jpg"))
    assert "6 rows of metrics and 2 results" in run([*YOLOV3, "sync", "run", "--dry-run"], env=logged_out).stdout


def test_images_weights_and_tensorboard_are_there_when_asked_for(shards, model, logged_out, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    asked = [f"tracking.{key}=true" for key in ("upload_images", "upload_model", "tensorboard")]
    # Without NMS there are false alarms, and so worst images, however good the model is.
    settings = micro_settings(shards, "run", *asked, "tracking.mode=offline", f"model.weights={model}", "eval.iou=1")
    run([*YOLOV3, "train", "quick", *settings], env=logged_out)
    assert "warning" not in run([*YOLOV3, "eval", "run"], env=logged_out).stderr
    text = segments(tmp_path / "run", logged_out)[-1][2]
    assert "worst_images" in text and "model.safetensors" in text
    overlays = [json.loads(path.read_text()) for path in tmp_path.glob("run/wandb/offline-*/**/*.boxes2D.json")]
    assert overlays and all(overlay["class_labels"]["0"] == "circle" for overlay in overlays)

    def board(job, name):
        return [
            (event.step, event.value) for event in EventAccumulator(f"run/tensorboard/{job}").Reload().Scalars(name)
        ]

    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert board("train", "loss") == [(row["step"], pytest.approx(row["loss"])) for row in rows]
    assert board("eval", "AP") == [(12, pytest.approx(result_of(tmp_path / "run", 12)["AP"]))]


def test_the_dashboard_is_valid_and_plots_what_is_logged(run_dir, shards, cli, tmp_path):
    from pipeline.tracking.dashboard import SECTIONS, workspace

    cli("eval", run_dir)
    cli("train", "classic", *micro_settings(shards, "classic", "train.steps=1"))
    logged = {*result_of(run_dir, 400), *read_rows(run_dir / "metrics.jsonl")[0]}
    logged |= set(read_rows(tmp_path / "classic/metrics.jsonl")[0])
    assert {name for names in SECTIONS.values() for name in names} <= logged
    spec = workspace("team", "cells")._to_model().spec.model_dump_json()
    assert all(name in spec for name in ("gradient_norm", "per_class", "precision_recall_table", "wandb/line/v0"))


def test_commands_that_need_an_account_say_so(run_dir, logged_out, refused):
    assert "no W&B runs" in refused("sync", run_dir)
    (run_dir / "wandb/offline-run-1").mkdir(parents=True)
    for command in (["sync", run_dir], ["dashboard"]):
        assert "wandb login" in run([*YOLOV3, *command], status=1, env=logged_out).stderr


def test_a_sweeps_trial_gets_its_own_folder_and_reports_ap_in_its_own_run(shards, logged_out, tmp_path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "launch/sweep.yaml").read_text())
    chosen = {
        key: {"value": space.get("value") or space.get("max") or space["values"][0]}
        for key, space in sweep["parameters"].items()
    }
    overrides = create_sweep_command_args({"args": chosen})["args_no_hyphens"]
    assert sweep["command"][1::2] == ["${program}", "${args_no_hyphens}"]
    command = [sys.executable, ROOT / sweep["program"], sweep["command"][2], *overrides]
    trial = logged_out | {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial7"}
    assert "W&B" not in run([*command, *micro_settings(shards, "", "tracking.mode=offline")], env=trial).stderr
    (run_dir,) = tmp_path.glob("runs/*/trial7")
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["augment"]["scale"] == 0.6
    recorded = segments(run_dir, logged_out)
    assert [found["run_id"] for found, _, _ in recorded] == ["trial7"] * 2
    assert sweep["metric"]["name"] in recorded[1][1][0]


def test_with_a_login_and_a_dead_server_training_still_ends_with_every_row(shards, logged_out, tmp_path):
    command = [
        *YOLOV3,
        "train",
        "quick",
        *micro_settings(shards, "run", "tracking.mode=auto", "tracking.every_steps=4"),
    ]
    assert "Recording offline" in run(command, env=logged_out | {"WANDB_API_KEY": "a" * 40}).stderr
    assert logged_steps(tmp_path / "run") == [4, 8, 12]
    assert list((tmp_path / "run/wandb").glob("offline-run-*"))

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from pipeline.filesystem.locks import is_locked
from pipeline.store.model_card import read_header
from support import ROOT, YOLOV3, logged_steps, micro_settings, result_of, run, torchrun, wait_for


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


def test_a_raw_dataset_scores_as_its_shards_do(model, run_dir, scenes, shards, cli, tmp_path):
    for name, data in {
        "split": shards / "val",
        "all": shards,
        "raw": scenes,
        "file": scenes / "annotations/instances_val.json",
    }.items():
        assert "on 21 images" in cli("eval", model, "--data", data, "--out", name)
        assert metrics(tmp_path / name) == metrics(tmp_path / "split")
    assert not list(tmp_path.glob("shards/*/train"))
    cli("eval", run_dir, "--data", scenes)
    assert result_of(run_dir, 400) == metrics(tmp_path / "split")


def test_mistakes_are_named(model, shards, refused):
    assert "no such run folder" in refused("eval", "nowhere")
    assert "not a run" in refused("eval", ".")
    assert "--data DATASET" in refused("eval", model)
    assert "holds no labels" in refused("eval", model, "--data", ".")
    assert "from 0 to 1" in refused("eval", model, "--data", shards / "val", "--out", "out", "--conf", "25")
    assert "not a device" in refused("eval", model, "--data", shards / "val", "--out", "out", "--device", "gpu")


def test_two_evaluators_share_three_models_and_a_third_changes_nothing(run_dir):
    def files():
        return {path: path.stat().st_mtime_ns for path in run_dir.rglob("*")}

    shutil.copy(run_dir / "models/step-200.safetensors", run_dir / "models/step-300.safetensors")
    pair = [subprocess.Popen([*YOLOV3, "eval", run_dir], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    scored = [evaluator.communicate(timeout=200)[0].count("on 21 images") for evaluator in pair]
    assert sum(scored) == len(list(run_dir.glob("eval/*/metrics.json"))) == 3
    assert [evaluator.returncode for evaluator in pair] == [0, 0]
    before = files()
    run([*YOLOV3, "eval", run_dir])
    assert files() == before


def test_an_evaluator_that_is_killed_midway_is_made_good_by_the_next(run_dir, cli):
    with subprocess.Popen([*YOLOV3, "eval", run_dir]) as evaluator:
        wait_for(lambda: is_locked(run_dir / "eval/.step-200.lock"))
        evaluator.send_signal(signal.SIGSTOP)
        assert cli("eval", run_dir).count("on 21 images") == 1  # The claim holds while its owner lives.
        evaluator.kill()
    assert "step-200.safetensors on 21 images" in cli("eval", run_dir)
    for lost in ("models/best.safetensors", "report.html"):
        (run_dir / lost).unlink()
        assert "on 21 images" not in cli("eval", run_dir) and (run_dir / lost).exists()


def test_two_ranks_give_the_results_of_one_and_survive_a_damaged_model(run_dir, cli, tmp_path):
    damaged = bytearray((run_dir / "models/step-200.safetensors").read_bytes())
    damaged[-1] ^= 1
    (run_dir / "models/step-200.safetensors").write_bytes(damaged)
    alone = shutil.copytree(run_dir, tmp_path / "alone")
    cli("eval", alone, "--batch-size=4", "--device=cpu", status=1)
    done = run(torchrun(2, "-m", "pipeline", "eval", run_dir, "--batch-size=4", "--device=cpu"), status=1)
    assert done.stdout.count("on 21 images") == done.stderr.count("step-200.safetensors is damaged") == 1
    for name in ("metrics.json", "detections.json", "diagnosis.json"):
        assert (run_dir / "eval/step-400" / name).read_bytes() == (alone / "eval/step-400" / name).read_bytes()


def test_a_watcher_follows_a_live_run_and_the_trainer_shows_its_ap(shards, cli, tmp_path):
    settings = micro_settings(shards, "run", "train.steps=1000000", "eval.every_steps=200")
    with (
        subprocess.Popen([*YOLOV3, "train", "quick", *settings], stdout=subprocess.PIPE, text=True) as trainer,
        subprocess.Popen([*YOLOV3, "eval", "run", "--watch", "--patience=8"]) as watcher,
    ):
        try:
            assert any(" AP 0." in line for line in trainer.stdout)
            assert "training" in cli("status", "run") and watcher.poll() is None
        finally:
            trainer.terminate()
        trainer.communicate()
        assert watcher.wait(100) == 0
    last = logged_steps(tmp_path / "run")[-1] // 200 * 200
    assert "AP" in result_of(tmp_path / "run", last) and "stopped" in cli("status", "run")


def test_a_minimum_ap_sets_the_exit_status(run_dir, model, shards, cli, refused):
    cli("eval", run_dir, "--watch", "--min-ap=0.05")
    assert "below --min-ap 0.99" in cli("eval", run_dir, "--min-ap=0.99", status=3)
    cli("eval", model, "--data", shards / "val", "--out", "out", "--min-ap=0.99", status=3)
    assert "fraction" in refused("eval", run_dir, "--min-ap=50")
    shutil.rmtree(run_dir / "models")
    cli("eval", run_dir)
    cli("eval", run_dir, "--min-ap=0", status=3)


def test_no_detections_give_ap_0_and_a_report(run_dir, cli):
    cli("train", run_dir / "config.yaml", "eval.conf=1")
    cli("eval", run_dir)
    assert result_of(run_dir, 400)["AP"] == 0 and "missed" in (run_dir / "report.html").read_text()


def test_status_shows_runs_and_only_the_settings_that_differ(run_dir, shards, cli, monkeypatch):
    cli("eval", run_dir)
    cli("train", "quick", *micro_settings(shards, "[bold]other"))
    with (run_dir / "metrics.jsonl").open("a") as rows:
        rows.write('{"step": 41')
    monkeypatch.setenv("COLUMNS", "80")
    printed, ap = cli("status", run_dir, "[bold]other", "nowhere", status=1), result_of(run_dir, 400)["AP"]
    assert max(map(len, printed.splitlines()[:-1])) <= 80 and "nowhere" in printed.splitlines()[-1]
    for part in ("finished", "400/400", f"AP {ap:.4f} at 400 on 21 images (95% interval", "[bold]other", "12/12"):
        assert part in printed
    assert re.findall(r"(?m)^  (\w+\.\w+: .*)", printed)[:2] == ["optimizer.lr: 0.01", "train.steps: 400"]
    first, second = json.loads(cli("status", "--json", run_dir, "[bold]other"))
    assert first["best"]["AP"] == ap and second["best"] is None and second["step"] == 12
    assert second["settings"] == {"optimizer.lr": 0.006, "train.steps": 12}


def test_the_cron_line_scores_every_run(run_dir, tmp_path):
    (tmp_path / "runs").mkdir()
    moved = run_dir.rename(tmp_path / "runs" / "a b")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    command = (ROOT / "launch/evaluate.cron").read_text().splitlines()[-1].split(maxsplit=5)[5]
    assert run(["env", f"PROJECT={tmp_path}", "sh", "-c", command]).stdout == ""
    assert result_of(moved, 400)["AP"] > 0

import json
import os
import pty
import shutil
import subprocess

import pytest
import torch
import yaml

from pipeline import Detector
from pipeline.store.model_card import read_header
from pipeline.store.model_file import load_model
from pipeline.tracking.metrics_log import read_rows
from support import YOLOV3, assert_same_weights, logged_steps, micro_settings, new_trainer, run


def test_a_run_folder_holds_what_the_docs_say(trained_run):
    rows = [json.loads(line) for line in (trained_run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(10, 401, 10))
    assert (
        rows[-1]["loss"] < 0.6 * rows[0]["loss"]
        and rows[-1]["lr"] == pytest.approx(1e-4)
        and rows[0]["images_per_second"] > 0
    )
    recorded = yaml.safe_load((trained_run / "config.yaml").read_text())
    assert recorded["train"]["steps"] == 400 and recorded["provenance"]["libraries"]["torch"] in torch.__version__
    assert sorted(path.name for path in (trained_run / "checkpoints").iterdir()) == ["step-200", "step-400"]
    assert read_header(trained_run / "models/last.safetensors") == read_header(
        trained_run / "models/step-400.safetensors"
    )


def test_default_folders_follow_the_data_and_the_settings_that_matter(dataset, edit_labels, cli, tmp_path):
    def runs_after(*settings):
        printed = cli(
            "train", "quick", *micro_settings(dataset, "")[3:], f"data.source={dataset}", "train.steps=1", *settings
        )
        return len(list((tmp_path / "runs").iterdir())), "already" in printed

    assert runs_after() == (1, False)
    assert runs_after("data.workers=1", "tracking.every_steps=3") == (1, True)
    assert runs_after("optimizer.lr=0.1") == (2, False)
    edit_labels(lambda labels: labels["annotations"].pop())
    assert runs_after() == (3, False)
    assert len(list((tmp_path / "shards").iterdir())) == 2


def test_resuming_with_other_settings_or_data_shows_the_difference(shards, cli, refused, tmp_path):
    cli("train", "quick", *micro_settings(shards, "run"))
    before = (tmp_path / "run/config.yaml").read_text()
    message = refused(
        "train", "quick", *micro_settings(shards, "run", "optimizer.lr=0.5", f"data.train={shards / 'val'}")
    )
    assert "optimizer.lr: 0.006 -> 0.5" in message and "data.train: content" in message
    assert (tmp_path / "run/config.yaml").read_text() == before
    assert "already" in cli("train", "quick", *micro_settings(shutil.copytree(shards, tmp_path / "moved"), "run"))
    assert "already" in cli("train", "run/config.yaml")


def test_someone_elses_config_is_not_overwritten(shards, refused, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "not written by a run" in refused("train", "quick", *micro_settings(shards, "."))
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


@pytest.mark.parametrize(
    "setting", ["optimizer.name=sgd", "optimizer.name=amsgrad", "optimizer.name=rmsprop", "train.precision=fp16"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(setting, shards, cli, tmp_path):
    settings = [setting, "checkpoint.every_steps=4", "tracking.every_steps=1"]
    cli("train", "quick", *micro_settings(shards, "whole", *settings))
    shard = next(shutil.copytree(tmp_path / "whole", tmp_path / "damaged").glob("checkpoints/step-12/*.safetensors"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    (tmp_path / "damaged/models/last.safetensors").unlink()
    with (tmp_path / "damaged/metrics.jsonl").open("a") as rows:
        rows.write('{"step": 1')
    printed = cli("train", "quick", *micro_settings(shards, "damaged", *settings))
    assert "step-12 is damaged" in printed and "Resuming from step 8" in printed
    assert_same_weights(tmp_path / "whole", tmp_path / "damaged")
    assert logged_steps(tmp_path / "damaged") == list(range(1, 13))


def test_divergence_stops_the_run_and_saves_no_model(shards, refused, tmp_path):
    settings = ["optimizer.name=sgd", "optimizer.lr=1e30", "train.steps=40"]
    assert "diverged" in refused("train", "quick", *micro_settings(shards, "run", *settings))
    assert not (tmp_path / "run/models").exists()


def test_weights_that_overflow_are_never_saved(shards, refused, tmp_path):
    settings = ["optimizer.name=sgd", "optimizer.lr=3e38", "optimizer.weight_decay=100", "checkpoint.every_steps=1"]
    assert "weights are not finite at step 1" in refused("train", "quick", *micro_settings(shards, "run", *settings))
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


def test_checkpoints_also_come_by_time_and_their_pause_is_logged(shards, cli, tmp_path):
    settings = ["train.steps=40", "checkpoint.every_minutes=0.001", "checkpoint.keep=40"]
    cli("train", "quick", *micro_settings(shards, "run", *settings))
    assert len(list(tmp_path.glob("run/checkpoints/step-*"))) > 1
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert sum(row["checkpoint_seconds"] for row in rows) > 0 and all(0.1 < row["memory_gb"] < 20 for row in rows)


def test_a_truncated_checkpoint_gives_way_to_the_one_before(run_dir, cli):
    before = read_header(run_dir / "models/last.safetensors")
    os.truncate(next(run_dir.glob("checkpoints/step-400/*.safetensors")), 1000)
    assert "step-400 is damaged" in cli("train", run_dir / "config.yaml", f"run.dir={run_dir}")
    assert read_header(run_dir / "models/last.safetensors") == before


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to mount")
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(shards, cli, refused, tmp_path):
    def command(name):
        settings = ["model.name=yolov3-tiny", "train.steps=4", "checkpoint.every_steps=1", "tracking.every_steps=1"]
        return "train", "quick", *micro_settings(shards, name, *settings)

    cli(*command("roomy"))
    (disk := tmp_path / "disk").mkdir()
    one_and_a_half = 3 * sum(path.stat().st_size for path in tmp_path.glob("roomy/checkpoints/step-4/*")) // 2
    run(["mount", "-t", "tmpfs", "-o", f"size={one_and_a_half}", "tmpfs", disk])
    try:
        message = refused(*command(disk / "run"))
        assert "step 2 could not be written" in message and "Earlier ones are intact" in message
        run(["mount", "-o", "remount,size=2g", disk])
        assert "Resuming from step 1" in cli(*command(disk / "run"))
        assert_same_weights(tmp_path / "roomy", disk / "run")
        assert logged_steps(disk / "run") == [1, 2, 3, 4]
    finally:
        run(["umount", "--lazy", disk])


def test_running_out_of_memory_names_the_key_to_lower(shards):
    settings = micro_settings(shards, "run", "model.name=yolov3", "model.size=2048", "train.precision=fp32")
    printed = run(["prlimit", f"--data={3 * 2**30}", *YOLOV3, "train", "quick", *settings], status=1).stderr
    assert "Set train.micro_batch_size=" in printed and "Traceback" not in printed


def test_synchronised_batch_norm_is_refused_on_a_cpu(shards, refused):
    assert "CUDA only" in refused("train", "quick", *micro_settings(shards, "run", "train.sync_batch_norm=true"))


def test_one_split_gets_a_recorded_hold_out(shards, cli, tmp_path):
    assert "118 images in batches of 8" in cli("train", "quick", *micro_settings(shards, "run", "data.val="))
    assert "on 13 images" in cli("eval", "run", "--conf", "0")
    held_out = {image["image_id"] for image in json.loads((tmp_path / "run/holdout.json").read_text())}
    assert {
        row["image_id"] for row in json.loads((tmp_path / "run/eval/conf=0.0/step-12/detections.json").read_text())
    } == held_out


def test_splits_with_other_classes_are_refused(dataset, edit_labels, cli, refused, tmp_path):
    edit_labels(lambda labels: labels["categories"][0].update(name="disc"), "val")
    cli("shard", dataset, "out")
    assert "disc" in refused("train", "quick", *micro_settings(tmp_path / "out", "run"))


def test_a_truncated_shard_is_named_before_training(shards, refused, tmp_path):
    os.truncate(shutil.copytree(shards, tmp_path / "cut") / "train/train-000000.tar", 10240)
    assert "train-000000.tar is missing or not" in refused("train", "quick", *micro_settings(tmp_path / "cut", "run"))


def test_anchors_are_fitted_unless_given(shards):
    def anchors(*settings):
        return (
            new_trainer(micro_settings(shards, "run", "model.name=yolov3-tiny", *settings))
            .state.network.architecture.head.levels[-1][1]
            .anchors
        )

    assert all(7 <= side <= 24 for anchor in anchors() for side in anchor)
    assert anchors("model.fit_anchors=false")[-1] == (344, 319)
    assert anchors("model.anchors=[[1,2],[3,4],[5,6],[7,8],[9,10],[11,12]]")[1] == (3, 4)


def test_fine_tuning_keeps_the_head_for_the_same_classes_in_any_order(model, dataset, edit_labels, cli, tmp_path):
    for split in ("train", "val"):
        edit_labels(
            lambda labels: [
                row.update({key: row[key] % 3 + 1})
                for rows, key in (("categories", "id"), ("annotations", "category_id"))
                for row in labels[rows]
            ],
            split,
        )
    cli("shard", dataset, "out")
    settings = [
        f"model.weights={model}",
        "optimizer.lr=0",
        "train.freeze_backbone=true",
        "train.steps=1",
        "train.average_decay=1",
    ]
    assert "with its head" in cli("train", "quick", *micro_settings(tmp_path / "out", "run", *settings))
    before, after = (Detector.load(path) for path in (model, "run/models/last.safetensors"))
    assert after.classes == ["triangle", "circle", "square"]
    images = sorted((dataset / "val").iterdir())
    assert sum(a.names[:1] == b.names[:1] != [] for a, b in zip(before(images), after(images), strict=True)) >= 16


def test_a_backbone_file_fills_the_backbone_alone(model, shards, cli, refused, tmp_path):
    cli("export", model, ".", "--format", "darknet")
    trained = load_model(model)[1]
    values = sum(tensor.numel() for tensor in trained.backbone.state_dict().values() if tensor.ndim)
    (tmp_path / "micro.conv.5").write_bytes((tmp_path / "last.weights").read_bytes()[: 20 + 4 * values])
    trainer = new_trainer(micro_settings(shards, "run", "model.weights=micro.conv.5"))
    network = trainer.state.network
    assert "the first 5 of 15 layers" in trainer.weights_origin
    same = [
        torch.equal(network.get_submodule(name).conv.weight, trained.get_submodule(name).conv.weight)
        for name in ("backbone.blocks.0", "backbone.blocks.4", "head.outputs.0", "neck.blocks.4")
    ]
    assert same == [True, True, False, False]
    assert "the network needs" in refused("import", "last.cfg", "micro.conv.5", "m.safetensors")


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(shards, cli):
    assert "step 12/12  epoch 1/1  loss" in cli("train", "quick", *micro_settings(shards, "logged"))
    ours, theirs = pty.openpty()
    command = [*YOLOV3, "train", "quick", *micro_settings(shards, "shown")]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        shown = b""
        while b"Trained" not in shown:
            shown += os.read(ours, 4096)
    assert all(part in shown.decode() for part in ("epoch 1/1", "━", "loss", "images/s", "left"))

"""Settings that are chosen from the data, the machine and the clock."""

import shutil
import signal
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pipeline.config.load import load_config
from pipeline.planning.choices import CPU_MODEL, GPU_MODEL, Machine, applied, choose
from pipeline.planning.plan import plan_run
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import read_rows
from support import (
    MAKE,
    MICRO_CFG,
    YOLOV3,
    assert_same_weights,
    micro_settings,
    needs_downloads,
    result_of,
    run,
    torchrun,
    wait_for,
    without_hub,
)

GPUS = Machine(ranks=4, has_gpus=True)


class Boxes:
    """A dataset as the rules see it: images of one size, with boxes of one size."""

    def __init__(self, image, box, images=500):
        self.rows, self.images = np.array([[*image, box, box]] * 20, np.float32), images

    def __len__(self):
        return self.images

    def box_sizes(self):
        return self.rows

    def part(self, _which):
        return []


def chosen(data, *settings, machine=None):
    config = load_config("finetune", settings)
    return applied(config, choose(config, data, machine or Machine()))


@pytest.mark.parametrize(
    ("image", "box", "size", "tile_scale"),
    [
        ((640, 480), 100, (320, 256), 0),
        ((1080, 1920), 300, (192, 320), 0),
        ((1000, 1000), 40, (384, 384), 0),
        ((1920, 1080), 40, (512, 288), 0),
        ((100, 100), 5, (320, 320), 0),
        ((4000, 3000), 12, (320, 320), 1),
        ((4000, 3000), 40, (320, 320), 0.4),
    ],
)
def test_size_and_tiles_follow_the_images_and_their_boxes(image, box, size, tile_scale):
    model = chosen(Boxes(image, box)).model
    assert (model.input_size, model.tile_scale) == (size, tile_scale)


def test_small_boxes_are_not_tiled_at_the_cost_of_large_ones():
    mixed = Boxes((640, 480), 20)
    assert chosen(mixed, "model.size=96").model.tile_scale == 0.8
    mixed.rows[:4, 2:] = 450
    assert chosen(mixed, "model.size=96").model.tile_scale == 0


def test_a_gpu_gets_more_of_everything_and_the_users_values_win():
    data = Boxes((1280, 720), 100)
    on_cpu, on_gpus = chosen(data), chosen(data, machine=GPUS)
    assert (on_cpu.model.name, on_gpus.model.name) == (CPU_MODEL, GPU_MODEL)
    assert on_gpus.train.batch_size == 64 and on_gpus.model.size == [640, 384]
    assert on_gpus.train.epochs > on_cpu.train.epochs > chosen(Boxes((1280, 720), 100, images=50_000)).train.epochs
    assert (on_cpu.train.freeze_until, on_gpus.train.freeze_until) == (1, 0.1)
    assert chosen(data, "model.pretrained=false").train.freeze_until == 0
    given = ["model.name=yolov3", "model.size=96", "model.tile_scale=0", "train.batch_size=5", "train.epochs=2"]
    given += ["train.freeze_until=0.3"]
    given += ["model.pixel_range=[0,4095]", "model.background=0"]
    assert chosen(Boxes((4000, 3000), 12), *given, machine=GPUS) == load_config("finetune", given)


def test_choices_are_printed_recorded_and_kept_on_other_hardware(shards, cli, tmp_path):
    settings = [
        f"data.source={shards}",
        f"model.name={MICRO_CFG}",
        "train.steps=2",
        "train.device=cpu",
        "tracking.mode=disabled",
    ]
    assert "Chose model.size=[320, 256]: the images' shape" in cli("train", "finetune", *settings)
    (folder,) = (tmp_path / "runs").iterdir()
    config, provenance = RunFolder(folder).read_config()
    assert config.model.size == [320, 256] and "CPU" in provenance.chosen["train.batch_size"]
    elsewhere = plan_run(load_config("finetune", settings), "finetune", GPUS)
    assert elsewhere.config == config and not elsewhere.choices
    assert "already" in cli("train", "finetune", *settings)
    assert RunFolder(folder).read_config()[1].chosen == provenance.chosen


def test_a_budget_gives_way_to_steps_that_the_user_gave_but_not_to_a_recipes():
    assert load_config("paper", ["train.minutes=5"]).train.steps is None
    assert load_config("paper", ["train.steps=7", "train.minutes=5"]).train.steps == 7


def test_a_run_by_the_clock_keeps_its_length_and_resumes_exactly(model, shards, cli, tmp_path):
    def settings(name, *more):
        exact = ["optimizer.name=sgd", "optimizer.lr=0.001", "checkpoint.every_steps=5", "tracking.every_steps=1"]
        return [
            "train",
            "quick",
            *micro_settings(shards, name, "train.steps=null", "train.minutes=0.12", *exact, *more),
        ]

    with subprocess.Popen([*YOLOV3, *settings("killed")], stdout=subprocess.DEVNULL) as trainer:
        wait_for(lambda: list(tmp_path.glob("killed/checkpoints/step-*")))
        trainer.send_signal(signal.SIGKILL)
    steps = RunFolder(tmp_path / "killed").read_config()[0].train.steps
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    assert "Resuming from step" in cli(*settings("killed"))
    cli(*settings("unbroken", "train.minutes=null", f"train.steps={steps}"))
    assert_same_weights(tmp_path / "unbroken", tmp_path / "killed")

    assert "Resuming from step" in run(torchrun(2, "-m", "pipeline", *settings("moved"))).stdout
    rates = [
        [(row["step"], row["lr"]) for row in read_rows(tmp_path / name / "metrics.jsonl")]
        for name in ("unbroken", "moved")
    ]
    assert rates[0] == rates[1] and len(rates[0]) == steps


def test_ranks_agree_on_the_length_of_a_run_by_the_clock(shards, tmp_path):
    settings = micro_settings(shards, "run", "train.steps=null", "train.minutes=0.03", "augment.multi_scale=[32,96]")
    printed = run(torchrun(2, "-m", "pipeline", "train", "quick", *settings)).stdout
    assert f"Chose train.steps={read_rows(tmp_path / 'run/metrics.jsonl')[-1]['step']}: a step takes" in printed


def test_with_no_network_the_default_stops_and_names_the_recipe_that_needs_none(shards, tmp_path):
    done = run([*YOLOV3, "run", "finetune", f"data.source={shards}"], status=1, env=without_hub(tmp_path))
    assert "RECIPE=quick" in done.stderr and "Traceback" not in done.stderr and not (tmp_path / "runs").exists()


@needs_downloads
def test_the_default_fine_tunes_a_pretrained_backbone_on_two_nodes(shards, tmp_path):
    import timm

    settings = ["model.size=128", "train.steps=80", "train.freeze_until=0.8", "tracking.mode=disabled"]
    printed = run(
        [*MAKE, "train", "NODES=2", "GPUS=0", f"DATA={shards}", f"RUN={tmp_path}/run", f"ARGS={' '.join(settings)}"]
    ).stdout
    assert f"Chose model.name={CPU_MODEL}" in printed and result_of(tmp_path / "run", 80)["AP50"] > 0.9
    trained, published = (
        load_file("run/models/last.safetensors"),
        timm.create_model(CPU_MODEL[5:], pretrained=True).state_dict(),
    )
    names = "conv_stem.weight", "bn1.running_mean", "blocks.4.0.conv_pw.weight"
    assert [torch.equal(trained[f"backbone.model.{name}"], published[name]) for name in names] == [True, True, False]

"""What is decided for GPUs, checked without one."""

import math

import pytest
import torch

from pipeline.config.load import load_config
from pipeline.config.schema import TrainConfig
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.runtime.contract import RankSettings
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_dtype
from pipeline.training.compiling import should_compile
from pipeline.training.ddp import synchronises_batch_norm
from support import CPU, GPU, micro_settings


def planned(shards, recipe, gpus, *settings):
    return plan_run(load_config(recipe, micro_settings(shards, "run", *settings)), recipe, Machine(gpus, has_gpus=True))


@pytest.mark.parametrize(("generation", "dtype"), [(6, torch.float32), (7, torch.float16), (9, torch.bfloat16)])
def test_precision_follows_the_gpu(generation, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert choose_dtype("auto", GPU) == dtype


@pytest.mark.parametrize(("optimizer", "rate", "decay"), [("muon", 2, 8), ("nesterov", 16, 1), ("adam", 2, 1)])
def test_the_batch_follows_the_gpus_and_the_rates_follow_the_batch(optimizer, rate, decay, shards):
    few, many = (planned(shards, "coco", gpus, f"optimizer.name={optimizer}").config for gpus in (2, 64))
    assert (few.train.batch_size, many.train.batch_size) == (64, 1024)
    assert few.optimizer.lr == load_config("coco").optimizer.lr == pytest.approx(many.optimizer.lr / rate)
    assert many.optimizer.weight_decay == pytest.approx(decay * few.optimizer.weight_decay)
    assert math.log(many.train.average_decay) == pytest.approx(16 * math.log(few.train.average_decay), rel=1e-3)


def test_below_its_limit_muon_s_rate_follows_the_root_of_the_batch(shards):
    recipe, halved = load_config("coco").optimizer, planned(shards, "coco", 1, "train.batch_size=16").config.optimizer
    assert (halved.lr, halved.weight_decay) == pytest.approx((recipe.lr / 2, recipe.weight_decay / 2))


def test_a_given_rate_is_not_scaled_and_a_scaled_one_stays_with_the_run(shards, cli):
    assert planned(shards, "coco", 64, "optimizer.lr=0.123").config.optimizer.lr == 0.123
    printed = cli("train", "coco", *micro_settings(shards, "run"))
    elsewhere, recorded = planned(shards, "coco", 8), load_config("run/config.yaml")
    assert elsewhere.config == recorded and not elsewhere.choices and recorded.train.batch_size == 8
    assert f"Chose optimizer.lr={recorded.optimizer.lr}: the recipe's value is for a batch of 64" in printed
    assert "already" in cli("train", "run/config.yaml")


def test_batch_norm_is_synchronised_when_a_gpu_has_few_images():
    def synchronises(ranks, device=GPU, **settings):
        return synchronises_batch_norm(TrainConfig(batch_size=64, **settings), World(device, size=ranks))

    assert synchronises(16) and synchronises(2, micro_batch_size=4) and synchronises(2, sync_batch_norm=True)
    assert not (synchronises(8) or synchronises(16, CPU) or synchronises(16, sync_batch_norm=False))


def test_a_run_compiles_only_if_it_is_long_for_its_number_of_sizes(shards):
    def compiles(*settings):
        return should_compile(planned(shards, "quick", 1, *settings), World(GPU))

    assert compiles("train.steps=5000") and not compiles("train.steps=4999")
    assert compiles("train.steps=15000", "augment.multi_scale=[64,96]")
    assert not compiles("train.steps=14999", "augment.multi_scale=[64,96]")


def test_gpus_that_torch_cannot_start_are_not_passed_over(shards, model, refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "Upgrade the NVIDIA driver" in refused("train", "quick", *micro_settings(shards, "run", "train.device=auto"))
    assert "Upgrade the NVIDIA driver" in refused("eval", model, "--data", shards)


def test_a_rank_that_was_started_for_a_gpu_does_not_take_the_cpu(shards, refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv(*RankSettings(has_gpu=True).as_variables().popitem())
    assert "0 GPUs are visible" in refused("train", "quick", *micro_settings(shards, "run", "train.device=auto"))


def test_a_gpu_that_is_too_old_for_torch_is_named(shards, refused, monkeypatch):
    volta = {"device_count": 1, "is_available": True, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in (volta | {"get_arch_list": ["sm_75", "sm_100", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert "V100 is too old" in refused("train", "quick", *micro_settings(shards, "run", "train.device=auto"))

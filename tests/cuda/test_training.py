import gc
import itertools
import shutil

import pytest
import torch

from support import (
    GPU,
    YOLOV3,
    assert_learns,
    assert_same_weights,
    micro_settings,
    needs_cuda,
    on_a_fixed_batch,
    result_of,
    run,
)

pytestmark = needs_cuda
TIMM = ["model.name=timm/resnet18", "model.pretrained=false"]


@pytest.mark.parametrize(
    ("recipe", "precision"), list(itertools.product(["quick", "finetune", "classic", "paper"], ["auto", "fp16"]))
)
def test_a_gpu_learns_without_making_the_host_wait(recipe, precision, shards):
    network = TIMM if recipe == "finetune" else ["model.name=yolov3-tiny"]
    settings = [*network, "augment.multi_scale=[]", f"train.precision={precision}"]
    trainer, batch = on_a_fixed_batch(shards, *settings, recipe=recipe, device=GPU)
    assert_learns(trainer, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(batch, 29)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "options", ["model.head=anchors train.compile=false", "model.head=anchor-free train.compile=true"]
)
def test_a_run_resumes_bit_for_bit_and_is_scored(options, shards, cli, tmp_path):
    def train(name):
        settings = ["model.name=yolov3-tiny", "train.device=cuda", "train.steps=400", *options.split()]
        return run([*YOLOV3, "train", "quick", *micro_settings(shards, name, *settings)]).stdout

    train("unbroken")
    shutil.copytree("unbroken", "resumed", ignore=shutil.ignore_patterns("step-400*", "last.*"))
    assert "Resuming from step 200" in train("resumed")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")
    cli("eval", "resumed", "--device", "cuda")
    assert result_of(tmp_path / "resumed", 400)["AP50"] > 0.4


def test_a_batch_that_does_not_fit_is_taken_in_halves(shards):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        settings = ["model.name=yolov3", "model.size=1024", "train.precision=bf16"]
        trainer, batch = on_a_fixed_batch(shards, *settings, device=GPU)
        assert trainer.passes in (2, 4, 8) and trainer.train_step(batch, 0)["gradient_norm"].isfinite()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

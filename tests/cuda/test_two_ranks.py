"""With one GPU, the two ranks share it and talk through gloo."""

from pathlib import Path

import pytest
import torch

from support import micro_settings, needs_cuda, run, torchrun

pytestmark = needs_cuda


def probed(shards, ranks, *settings):
    fixed = ["model.name=yolov3-tiny", "train.precision=fp32", "train.batch_size=7"]
    probe = Path(__file__).with_name("probe_ranks.py")
    run(torchrun(ranks, probe, "saved.pt", *micro_settings(shards, "run", *fixed, *settings)))
    return torch.load("saved.pt")


def assert_same_steps(found, expected):
    for step, expected_step in zip(found, expected, strict=True):
        for tensor, expected_tensor in zip(step, expected_step, strict=True):
            assert (tensor - expected_tensor).norm() < 0.02 * expected_tensor.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_small_shares_get_the_batch_norm_of_the_whole_batch(compiled, shards):
    assert_same_steps(probed(shards, 2, f"train.compile={compiled}"), probed(shards, 1))


def test_compiled_ranks_match_eager_ones_over_sizes_and_micro_batches(shards):
    settings = ["train.batch_size=16", "train.micro_batch_size=4", "train.sync_batch_norm=false"]
    settings += ["augment.multi_scale=[64,96]", "augment.multi_scale_every_steps=1"]
    assert_same_steps(probed(shards, 2, *settings, "train.compile=true"), probed(shards, 2, *settings))

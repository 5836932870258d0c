import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.config.load import load_config
from pipeline.data.records import CROWD
from pipeline.training.muon import Muon
from pipeline.training.optim import Schedule
from pipeline.training.throughput import Meter
from support import assert_learns, on_a_fixed_batch, targets_of

LOSSES = [("coco", "anchors"), ("classic", "anchors"), ("paper", "anchors"), ("finetune", "anchor-free")]


@pytest.mark.parametrize(
    "setting",
    [f"optimizer.name={name} optimizer.lr=0.03" for name in ("sgd", "nesterov")]
    + [f"optimizer.name={name}" for name in ("adam", "adamw", "amsgrad", "rmsprop", "muon")]
    + [f"schedule.name={name}" for name in ("step", "multistep", "cosine", "linear")]
    + [
        "model.head=anchor-free",
        "model.size=[96,64]",
        "train.precision=fp32",
        "train.precision=bf16",
        "train.precision=fp16",
    ],
)
def test_each_option_lowers_the_loss(setting, shards):
    assert_learns(*on_a_fixed_batch(shards, "optimizer.weight_decay=0.0005", "optimizer.lr=0.003", *setting.split()))


@pytest.mark.parametrize("recipe", ["demo", "quick", "finetune", "coco", "classic", "paper"])
def test_each_recipe_lowers_the_loss(recipe, shards):
    assert_learns(*on_a_fixed_batch(shards, "model.name=yolov3-tiny", "augment.multi_scale=[]", recipe=recipe))


def test_schedules_have_their_published_shapes():
    def factors(recipe, total, *steps, settings=()):
        schedule = Schedule(load_config(recipe, settings).schedule, total, steps_per_epoch=10)
        return list(map(schedule.factor, steps))

    assert factors("paper", 500_200, 499, 999, 399_999, 400_000, 449_999, 450_000) == pytest.approx(
        [1 / 16, 1, 1, 0.1, 0.1, 0.01]
    )
    assert factors("classic", 1000, 0, 199, 200, 400) == pytest.approx([1, 1, 0.1, 0.01])
    assert factors("quick", 1001, 49, 100, 325, 1000) == pytest.approx([0.5, 1, 0.7525, 0.01])
    cosine = ["schedule.name=cosine", "schedule.final=0.05"]
    assert factors("coco", 1001, 49, 100, 400, 1000, settings=cosine) == pytest.approx([0.5, 1, 0.7625, 0.05])


def test_the_backbone_has_its_own_rate_and_only_weights_decay(shards):
    state = on_a_fixed_batch(shards, "optimizer.backbone_lr=0.5")[0].state
    backbone = set(state.network.backbone.parameters())
    for group in state.optimizer.param_groups:
        for parameter in group["params"]:
            assert group["peak_lr"] == (0.5 if parameter in backbone else 0.006) * (5 if parameter.ndim == 1 else 1)
            assert (group["weight_decay"] > 0) == (parameter.ndim == 4)


def test_muon_steps_by_about_as_much_in_every_direction():
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.zeros(128, 32, 3, 3).to(memory_format=torch.channels_last))
    optimizer = Muon([{"params": [kernel], "orthogonal": True, "lr": 1.0}], (0.9, 0.99))
    gradient = torch.randn_like(kernel) * torch.logspace(0, -1, 64).repeat(2)[:, None, None, None]
    kernel.grad = gradient.clone()
    optimizer.step()
    sizes = torch.linalg.svdvals(kernel.detach().reshape(2, 64, -1))
    assert sizes.max() < 2 * sizes.min() and kernel.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.2)
    assert (kernel * gradient).sum((1, 2, 3)).max() < 0


def test_muon_takes_kernels_of_all_shapes_together_as_newton_schulz_takes_each():
    def orthogonal(block):
        block = block.double() / block.norm()
        for _ in range(4):
            gram = block @ block.T
            block = 3.4445 * block + (-4.7750 * gram + 2.0315 * gram @ gram) @ block
        return block.float() * 0.2 * max(block.shape) ** 0.5

    torch.manual_seed(0)
    shapes = [(128, 32, 3, 3), (16, 3, 3, 3), (64, 16, 1, 1), (72, 24, 1, 1)]
    kernels = [torch.nn.Parameter(torch.randn(shape).to(memory_format=torch.channels_last)) for shape in shapes]
    optimizer = Muon([{"params": kernels, "orthogonal": True, "lr": 0.5, "weight_decay": 0.1}], (0.9, 0.99))
    expected, momenta = [kernel.detach().clone() for kernel in kernels], [0] * len(kernels)
    for _ in range(2):
        for index, kernel in enumerate(kernels):
            kernel.grad = torch.randn_like(kernel) + 3  # One direction stands out, as it does in training.
            momenta[index] = 0.9 * momenta[index] + 0.1 * kernel.grad
            blocks = momenta[index].flatten(1).split(64 if len(kernel) % 64 == 0 else len(kernel))
            expected[index] = 0.95 * expected[index] - 0.5 * torch.cat(list(map(orthogonal, blocks))).view_as(kernel)
        optimizer.step()
    torch.testing.assert_close(kernels, expected, rtol=0, atol=2e-3)


def test_the_ema_is_the_stated_average_of_the_weights(shards):
    trainer, batch = on_a_fixed_batch(shards, "train.average_decay=0.3")
    expected = {name: tensor.clone() for name, tensor in trainer.state.network.state_dict().items()}
    for step, decay in enumerate([1 / 10, 2 / 11, 3 / 12, 0.3, 0.3]):
        trainer.train_step(batch, step)
        for name, tensor in trainer.state.network.state_dict().items():
            if tensor.is_floating_point():
                expected[name] = decay * expected[name] + (1 - decay) * tensor
    torch.testing.assert_close(trainer.state.ema.weights, expected)


def test_micro_batches_are_even(shards):
    trainer, batch = on_a_fixed_batch(shards, "train.micro_batch_size=7")
    assert [len(part.images) for part in batch.split(trainer.passes)] == [4, 4]


def test_a_frozen_backbone_keeps_its_weights_and_statistics(shards, model):
    trainer, batch = on_a_fixed_batch(shards, f"model.weights={model}", "train.freeze_backbone=true")
    before = copy.deepcopy(trainer.state.network)
    trainer.train_step(batch, 5)
    torch.testing.assert_close(
        trainer.state.network.backbone.state_dict(), before.backbone.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(trainer.state.network.neck.blocks[-1].conv.weight, before.neck.blocks[-1].conv.weight)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop", "muon"])
def test_a_non_finite_step_changes_nothing(optimizer, shards):
    trainer, batch = on_a_fixed_batch(shards, f"optimizer.name={optimizer}", "optimizer.clip_norm=0")

    def learned():
        tensors = trainer.state.tensors().items()
        return {
            name: value.clone()
            for name, value in tensors
            if name.startswith(("network", "optimizer")) and value.is_floating_point()
        }

    trainer.train_step(batch, 0)
    before = learned()
    trainer.train_step(batch._replace(images=batch.images * torch.nan), 1)
    torch.testing.assert_close(learned(), before, rtol=0, atol=0)
    assert trainer.state.skipped_in_a_row == 1
    trainer.train_step(batch, 2)
    assert trainer.state.skipped_in_a_row == 0


@pytest.mark.parametrize(("recipe", "head"), LOSSES)
def test_the_step_compiles_with_no_break_and_no_recompile_as_box_counts_vary(recipe, head, shards):
    def counting(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    trainer, batch = on_a_fixed_batch(shards, "augment.multi_scale=[]", f"model.head={head}", recipe=recipe)
    eager, graphs = on_a_fixed_batch(shards, "augment.multi_scale=[]", f"model.head={head}", recipe=recipe)[0], []
    torch.compiler.reset()
    trainer.compile(counting)
    for step, count in enumerate((5, 0, 1, 40, 300)):
        boxes = [(n % 3, n % 40, n % 31, n % 40 + 9 + n % 7, n % 31 + 12) for n in range(count)]
        varied = batch._replace(targets=targets_of(*[boxes + [(CROWD, 0, 0, 20, 20)] * step] * 8))
        torch.testing.assert_close(trainer.train_step(varied, step), eager.train_step(varied, step))
    assert len(graphs) == 2  # the network and the loss


@pytest.mark.parametrize(("recipe", "head"), [("quick", "anchors"), *LOSSES])
def test_a_step_never_reads_a_value_back(recipe, head, shards):
    """On a GPU each of these operations would make the host wait."""
    waits = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero", "repeat_interleave"}
    seen = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            name = operation.overloadpacket.__name__
            masked = name.startswith("index") and any(
                getattr(i, "dtype", 0) == torch.bool for i in tree_leaves(arguments[1:2])
            )
            seen.add("masked_select" if masked else name)
            return operation(*arguments, **options or {})

    trainer, batch = on_a_fixed_batch(shards, "augment.multi_scale=[]", f"model.head={head}", recipe=recipe)
    meter = Meter(trainer.world, 8, 30)
    trainer.train_step(batch, 0)
    with Recording():
        meter.add(trainer.train_step(batch, 1))
    assert "convolution_backward" in seen and not seen & waits


@pytest.mark.parametrize(("recipe", "head"), [("quick", "anchors"), *LOSSES])
def test_a_step_on_another_device_leaves_no_tensor_on_the_cpu(recipe, head, shards, monkeypatch):
    """The meta device stands in for a GPU. It lacks autocast, and of fused kernels we only check the arguments."""
    seen, mixed = set(), set()

    class Checking(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            name = operation.overloadpacket.__name__
            tensors = [leaf for leaf in tree_leaves([arguments, options]) if isinstance(leaf, torch.Tensor)]
            seen.add(name)
            if {tensor.device.type for tensor in tensors if tensor.ndim} == {"meta", "cpu"}:
                mixed.add(name)
            return None if name.startswith(("_fused", "_amp")) else operation(*arguments, **options or {})

    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    settings = "augment.multi_scale=[]", f"model.head={head}", "train.precision=fp32"
    with Checking():
        trainer, batch = on_a_fixed_batch(shards, *settings, recipe=recipe, device=torch.device("meta"))
        terms = trainer.train_step(batch, 0)
    assert "convolution_backward" in seen and not mixed
    assert all(tensor.is_meta for tensor in (*terms.values(), *trainer.state.ema.weights.values()))

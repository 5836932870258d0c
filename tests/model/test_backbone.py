import pytest
import torch
from msgspec.structs import replace

from pipeline.config.schema import ModelConfig
from pipeline.errors import UserError
from pipeline.model.network import Network
from pipeline.planning.model_design import named_architecture
from support import YOLOV3, lively_network, micro_settings, needs_downloads, new_trainer, run, without_hub

FAMILIES = [
    "resnet18",
    "mobilenetv3_small_050",
    "efficientnet_lite0",
    "regnetx_002",
    "convnext_atto",
    "swin_tiny_patch4_window7_224",
]


def on_timm(name, size=(128, 96), **settings):
    return named_architecture(ModelConfig(name=f"timm/{name}", size=list(size), **settings))


@pytest.mark.parametrize(("name", "head"), [*((name, None) for name in FAMILIES), ("resnet18", "anchors")])
def test_a_backbone_feeds_three_levels_and_folds_exactly(name, head):
    network, images = lively_network(on_timm(name, head=head), (128, 96)), torch.rand(1, 3, 96, 128)
    network.backbone.freeze_unused()
    before, cells = network(images), [(128 // stride) * (96 // stride) for stride in (32, 16, 8)]
    assert before.shape[1] == (3 if head else 1) * sum(cells)
    before.sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters() if parameter.requires_grad)
    torch.testing.assert_close(network.fold_batch_norm()(images), before, atol=2e-3, rtol=0)
    assert not [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "Did you mean"),
        ("vit_tiny_patch16_224", "needs 8, 16 and 32"),
        ("inception_v3", "padded convolutions"),
        ("hf-hub:a/b", "no model"),
        ("resnet18.x", "no weights"),
    ],
)
def test_an_unusable_backbone_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        on_timm(name, (224, 224))


def test_the_light_neck_also_reads_the_map_at_stride_4():
    network = Network(architecture := on_timm("mobilenetv3_small_050"), (128, 96)).eval()
    maps = network.backbone([torch.rand(1, 3, 96, 128)])
    assert [features.shape[3] for features in maps] == [32, 16, 8, 4]
    assert not torch.equal(network.neck(maps)[0], network.neck([maps[0] + 1, *maps[1:]])[0])

    backbone = architecture.backbone
    without = replace(backbone, indices=backbone.indices[1:], channels=backbone.channels[1:])
    assert Network(replace(architecture, backbone=without), (128, 96))(torch.rand(2, 3, 96, 128)).shape[1] == 252


@pytest.mark.parametrize("head", ["anchors", "anchor-free"])
@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "resnet18", "resnet50"])
def test_the_neck_and_head_are_sized_to_the_backbone(name, head):
    network = Network(on_timm(name, head=head), (128, 96))
    backbone, *others = (sum(map(torch.numel, part.parameters())) for part in network.children())
    assert 0.05 * backbone < sum(others) < 1.6 * backbone


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [("resnet18", ("conv1", "bn1", "layer1")), ("mobilenetv4_conv_small", ("conv_stem", "bn1", "blocks.0"))],
)
def test_freezing_up_to_stride_4_takes_the_stem_and_the_first_stage(name, prefixes):
    network = Network(on_timm(name), (128, 96))
    network.freeze(network.backbone.modules_up_to(4))
    for key, module in network.train().backbone.model.named_modules():
        if hasattr(module, "weight"):
            assert module.weight.requires_grad == module.training != key.startswith(prefixes)


def test_a_timm_model_exports_to_onnx_and_not_to_darknet(shards, cli, refused, tmp_path):
    cli("train", "quick", *micro_settings(shards, "run", "model.name=timm/mobilenetv3_small_050", "train.steps=1"))
    assert "--format onnx" in refused("export", "run/models/last.safetensors", "out", "--format", "darknet")
    assert not (tmp_path / "out").exists()
    assert "agrees with torch" in cli("export", "run/models/last.safetensors", "m.onnx", "--format", "onnx")
    assert "timm/mobilenetv3_small_050" in cli("summary", "run/models/last.safetensors")


@needs_downloads
def test_pretrained_weights_are_loaded_and_never_needed_again(shards, cli, tmp_path):
    import timm

    settings = micro_settings(shards, "run", "model.name=timm/resnet18.a1_in1k", "train.steps=1")
    backbone = new_trainer(settings).state.network.backbone
    assert torch.equal(backbone.model.conv1.weight, timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight)
    cli("train", "quick", *settings)
    assert "Best: AP" in run([*YOLOV3, "eval", "run"], env=without_hub(tmp_path)).stdout

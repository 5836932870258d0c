import os

import pytest
import torch

from pipeline.errors import UserError
from pipeline.model.backbone import timm_layers
from support import YOLOV3, lively_network, micro_settings, run, stepper_and_stream

FAMILIES = [
    "resnet18",
    "mobilenetv3_small_050",
    "efficientnet_lite0",
    "regnetx_002",
    "convnext_atto",
    "swin_tiny_patch4_window7_224",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_backbone_feeds_three_heads_and_folds_exactly(name):
    network, images = lively_network(timm_layers(name, (128, 96)), (128, 96)), torch.rand(1, 3, 96, 128)
    network.blocks[0].freeze_unused()
    before = network(images)
    assert [logits.shape[1] for logits in before] == [3 * (128 // stride) * (96 // stride) for stride in (32, 16, 8)]
    sum(logits.sum() for logits in before).backward()
    assert all(parameter.grad is not None for parameter in network.parameters() if parameter.requires_grad)
    torch.testing.assert_close(network.fold_batch_norm()(images), before, atol=2e-3, rtol=0)
    assert not [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "Did you mean"),
        ("vit_tiny_patch16_224", "needs 8, 16 and 32"),
        ("hf-hub:a/b", "no model"),
        ("resnet18.x", "no weights"),
    ],
)
def test_an_unusable_backbone_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        timm_layers(name, (224, 224))


def test_a_timm_model_exports_to_onnx_and_not_to_darknet(shards, cli, refused, tmp_path):
    cli("train", "quick", *micro_settings(shards, "run", "model.name=timm/mobilenetv3_small_050", "train.steps=1"))
    assert "--format onnx" in refused("export", "run/models/last.safetensors", "out", "--format", "darknet")
    assert not (tmp_path / "out").exists()
    assert "agrees with torch" in cli("export", "run/models/last.safetensors", "m.onnx", "--format", "onnx")
    assert "timm/mobilenetv3_small_050" in cli("summary", "run/models/last.safetensors")


@pytest.mark.skipif("YOLOV3_TEST_DOWNLOADS" not in os.environ, reason="YOLOV3_TEST_DOWNLOADS is not set")
def test_pretrained_weights_are_loaded_and_never_needed_again(shards, cli, tmp_path):
    import timm

    settings = micro_settings(shards, "run", "model.name=timm/resnet18.a1_in1k", "train.steps=1")
    backbone = stepper_and_stream(settings)[0].state.network.blocks[0]
    assert torch.equal(backbone.model.conv1.weight, timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight)
    cli("train", "quick", *settings)
    no_hub = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "empty"),
        "HF_HUB_CACHE": str(tmp_path / "empty"),
    }
    assert "Best: AP" in run([*YOLOV3, "eval", "run"], env=no_hub).stdout

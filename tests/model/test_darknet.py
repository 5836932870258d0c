import json
import struct

import pytest
import torch
from torch.nn import functional

from opencv_darknet import opencv_predictor
from pipeline import Detector
from pipeline.inference.predictor import Predictor
from pipeline.model import specs
from pipeline.model.blocks import ConvBlock, MaxPoolBlock
from pipeline.model.darknet.cfg import format_cfg, parse_cfg, read_cfg
from pipeline.model.darknet.parts import join_layers, split_layers
from pipeline.model.darknet.weights import write_weights
from support import CPU, MICRO_CFG, lively_network, real_data

CFGS = [
    "yolov3",
    "yolov3-tiny",
    "yolov3-spp",
    "yolov3-voc",
    "yolov3-tiny_3l",
    "yolov3-tiny-prn",
    "yolov4-tiny",
    "yolo-fastest-1.1",
]


def assert_matches_opencv(path, size, tmp_path):
    network = lively_network(split_layers(read_cfg(path).layers)[0], size)
    write_weights(network, tmp_path / "random.weights")
    canvases = torch.randint(256, (1, size[1], size[0], 3), dtype=torch.uint8)
    their_corners, their_scores = opencv_predictor(path, tmp_path / "random.weights")(canvases)
    corners, scores = Predictor(network, size, CPU, torch.float32).predict(canvases)
    assert scores.std(dim=1).mean() > 0.01
    torch.testing.assert_close(scores, their_scores, atol=2e-4, rtol=0)
    torch.testing.assert_close(corners, their_corners, atol=0.1, rtol=1e-3)
    (tmp_path / "random.weights").unlink()


@pytest.mark.parametrize("name", CFGS)
def test_published_cfgs_match_opencv_on_random_weights(name, tmp_path):
    path = real_data(f"data/darknet/{name}.cfg")
    assert_matches_opencv(path, (224, 160), tmp_path)
    assert join_layers(split_layers(read_cfg(path).layers)[0]) == read_cfg(path).layers


def test_a_cfg_that_reads_an_output_convolution_imports_and_exports_exactly(cli, tmp_path):
    conv, head = (
        "[convolutional]\nfilters={}\nsize=1\nstride={}\nactivation=linear\n",
        "[yolo]\nanchors=9,9\nmask=0\nnum=1\nclasses=1\n",
    )
    sections = [conv.format(4, 2), conv.format(6, 1), head, "[route]\nlayers=-2\n", conv.format(6, 1), head]
    (tmp_path / "a.cfg").write_text("".join(["[net]\nwidth=8\nheight=8\nchannels=3\n", *sections]))
    values = torch.randn(4 * 4 + 6 * 5 + 6 * 7, generator=torch.Generator().manual_seed(0)) / 3
    (tmp_path / "a.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + values.numpy().tobytes())
    cli("import", "a.cfg", "a.weights", "b.safetensors")
    cli("export", "b.safetensors", ".", "--format", "darknet")
    canvases = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8)
    ours = Detector.load("b.safetensors", precision="fp32").predict(canvases)
    for name in "ab":
        theirs = opencv_predictor(tmp_path / f"{name}.cfg", tmp_path / f"{name}.weights")(canvases)
        torch.testing.assert_close(ours, tuple(theirs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("activation", ["leaky", "relu", "logistic", "mish", "swish"])
def test_each_activation_matches_opencv(activation, tmp_path):
    text = MICRO_CFG.read_text().replace("leaky", activation).replace("mask=0,1", "mask=2,0")
    (tmp_path / "a.cfg").write_text(format_cfg(parse_cfg(text, "a.cfg")))  # OpenCV lacks some of Darknet's defaults.
    assert_matches_opencv(tmp_path / "a.cfg", (96, 64), tmp_path)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 1, 1), (2, 2, 1), (3, 2, 2), (5, 1, 4), (3, 2, 0), (4, 3, 3), (3, 1, 4)]
)
@pytest.mark.parametrize("side", [7, 8])
def test_max_pooling_follows_darknets_loop(size, stride, padding, side):
    features = torch.randn(1, 1, side, side) - 3
    starts = [index * stride - padding // 2 for index in range((side + padding - size) // stride + 1)]
    expected = [[features[0, 0, max(y, 0) : y + size, max(x, 0) : x + size].max() for x in starts] for y in starts]
    assert torch.equal(MaxPoolBlock(specs.MaxPool(size, stride, padding))(features)[0, 0], torch.tensor(expected))


def test_dilation_spreads_the_kernel_and_its_padding():
    block = ConvBlock(specs.Conv(2, 3, padding=1, dilation=2, batch_norm=False, activation="linear"), 3)
    spread, features = torch.zeros(2, 3, 5, 5), torch.randn(1, 3, 9, 9)
    spread[..., ::2, ::2] = block.conv.weight
    torch.testing.assert_close(block(features), functional.conv2d(features, spread, block.conv.bias, padding=2))


def test_a_real_model_finds_the_reference_boxes(fastest):
    found = Detector.load(fastest, precision="fp32", conf=0.5)(real_data("data/darknet/dog.jpg"))
    for name, (x, y, w, h), score in [
        ("car", (454.1, 76.4, 230.5, 104.0), 0.897),
        ("dog", (122.9, 220.6, 242.3, 294.7), 0.654),
    ]:
        assert found.boxes[found.names.index(name)] == pytest.approx([x, y, x + w, y + h], abs=1)
        assert found.scores[found.names.index(name)] == pytest.approx(score, abs=0.01)


def test_a_real_model_has_the_reference_ap(fastest, cli, tmp_path):
    cli("shard", real_data("data/coco/annotations/instances_val2017.json"), "coco")
    assert "warning" not in cli("eval", fastest, "--data", "coco/val", "--out", "result")
    assert json.loads((tmp_path / "result/metrics.json").read_text())["AP"] == pytest.approx(0.1421, abs=0.003)


def test_a_real_model_exports_the_bytes_that_it_came_from(fastest, cli, tmp_path):
    cli("export", fastest, "out", "--format", "darknet")
    original = real_data("data/darknet/yolo-fastest-1.1.weights")
    assert (tmp_path / "out/fastest.weights").read_bytes()[20:] == original.read_bytes()[20:]
    assert read_cfg(tmp_path / "out/fastest.cfg") == read_cfg(original.with_suffix(".cfg"))


def test_both_header_sizes_give_the_model_that_was_exported(model, cli, tmp_path):
    cli("export", model, ".", "--format", "darknet")
    values = (tmp_path / "last.weights").read_bytes()[20:]
    (tmp_path / "old.weights").write_bytes(struct.pack("<4i", 0, 1, 0, 9) + values)
    (tmp_path / "last.names").write_bytes(b"\xef\xbb\xbfcircle \r\n\r\nsquare\r\ntriangle")
    for name in ("last", "old"):
        cli("import", "last.cfg", f"{name}.weights", "again.safetensors", "--names", "last.names")
        cli("export", "again.safetensors", "again", "--format", "darknet")
        assert (tmp_path / "again/again.weights").read_bytes()[20:] == values
        card = Detector.load("again.safetensors").card
        assert (card.classes, card.resize) == (["circle", "square", "triangle"], "letterbox")


@pytest.mark.parametrize("change", [-40, 40])
def test_weights_of_the_wrong_length_name_both_counts(change, model, cli, refused, tmp_path):
    cli("export", model, ".", "--format", "darknet")
    content = (tmp_path / "last.weights").read_bytes()
    (tmp_path / "last.weights").write_bytes((content + bytes(40))[: len(content) + change])
    needed, message = (len(content) - 20) // 4, refused("import", "last.cfg", "last.weights", "m.safetensors")
    assert f"{needed + change // 4:,} values" in message and f"needs {needed:,}" in message
    assert not (tmp_path / "m.safetensors").exists()

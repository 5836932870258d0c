import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import UserError
from pipeline.model import specs
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.cfg import Cfg, format_cfg, parse_cfg, read_cfg
from pipeline.model.darknet.parts import backbone_length, join_layers, split_layers
from pipeline.model.network import Network
from pipeline.model.shapes import image_shape, output_shapes
from support import MICRO_CFG, real_data

TEXT = MICRO_CFG.read_text()
ACTIVATIONS = st.sampled_from(["linear", "leaky", "relu", "logistic", "mish", "swish"])


@st.composite
def networks(draw):
    layers = [specs.Conv(8, 3, 2, 1)]
    for index in range(1, draw(st.integers(1, 8))):
        size, earlier = draw(st.sampled_from([1, 3, 5])), st.integers(0, index - 1)
        conv = st.builds(
            specs.Conv,
            *map(st.just, (8, size, 1, size // 2)),
            *(st.sampled_from([1, 2, 4]), st.integers(1, 3 if size > 1 else 1), st.booleans(), ACTIVATIONS),
        )
        pool = st.integers(1, 6).map(lambda size: specs.MaxPool(size, 1, size - 1))
        shortcut = st.builds(specs.Shortcut, st.lists(earlier, min_size=1, max_size=2).map(tuple), ACTIVATIONS)
        route = st.builds(specs.Route, st.tuples(earlier, earlier), st.just(2), st.integers(0, 1))
        layers.append(draw(conv | pool | shortcut | route | st.builds(specs.Dropout, st.floats(0, 0.9))))
    anchors = tuple(draw(st.lists(st.tuples(*[st.floats(0.5, 500)] * 2), min_size=1, max_size=5)))
    mask = tuple(draw(st.lists(st.integers(0, len(anchors) - 1), min_size=1, max_size=3)))
    head = specs.Yolo(anchors, mask, draw(st.integers(1, 4)), draw(st.floats(1, 2)))
    output = specs.Conv(len(mask) * (5 + head.classes), padding=draw(st.integers(0, 1)), batch_norm=False)
    return Cfg((*layers, specs.Upsample(2), output, head), (32, 16), draw(st.sampled_from(["stretch", "letterbox"])))


@given(networks())
def test_a_network_survives_the_round_trip_and_has_the_predicted_shape(cfg):
    assert parse_cfg(format_cfg(cfg), "x") == cfg
    assert join_layers(split_layers(cfg.layers)[0]) == cfg.layers
    logits = Network(split_layers(cfg.layers)[0], cfg.size).eval()(torch.zeros(1, 3, 16, 32))
    channels, height, width = output_shapes(cfg.layers, [image_shape(cfg.size)])[len(cfg.layers) - 1]
    assert logits.numel() == channels * height * width


@given(
    networks(), st.sampled_from(["=", " = ", "\t=\t"]), st.sampled_from(["\r\n", "\n\n", " # note\n", "\n; note\n  "])
)
def test_spacing_comments_and_line_ends_change_nothing(cfg, equals, line_end):
    assert parse_cfg(format_cfg(cfg).replace("=", equals).replace(",", ", ").replace("\n", line_end), "x") == cfg


@given(
    st.integers(0, len(TEXT.splitlines()) - 1),
    st.sampled_from(["", "0", "-7", "1e99", "nan", "inf", "x", "1,2", "2.5"]),
)
def test_any_value_gives_a_network_or_a_message(line, value):
    lines = TEXT.splitlines()
    lines[line] = f"{lines[line].partition('=')[0]}={value}"
    try:
        cfg = parse_cfg("\n".join(lines), "my.cfg")
    except UserError as error:
        assert str(error).startswith("my.cfg")
    else:
        network = Network(split_layers(cfg.layers)[0], cfg.size).eval()
        assert network(torch.zeros(1, 3, 64, 64)).shape[:2] == (1, 2 * 4 * 4 + 2 * 8 * 8)


def test_defaults_are_darknets():
    text = "[net]\nwidth=8\nheight=8\n[maxpool]\nstride=2\n[upsample]\n[conv]\nfilters=25\n[yolo]\nanchors=1,2"
    conv = specs.Conv(25, 1, 1, 0, batch_norm=False, activation="logistic")
    assert parse_cfg(text, "x").layers == (
        specs.MaxPool(2, 2, 1),
        specs.Upsample(2),
        conv,
        specs.Yolo(((1, 2),), (0,), 20),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers=-1,2", "layers=-1,40", "Use 0 to 10"),
        ("layers=-1,2", "layers=-1,0", "different sizes"),
        ("width=64", "width=70", "Use 64"),
        ("filters=16\nsize=3", "xnor=1\nfilters=16\nsize=3", "xnor=1 in [convolutional] is not supported"),
        ("[dropout]", "[sam]", "[sam] is not supported"),
        ("scale_x_y=2", "new_coords=1", "new_coords=1"),
        ("activation=leaky", "activation=selu", "selu"),
        ("from=-2", "from=-2,x", "not a number"),
    ],
)
def test_a_fault_names_its_line_and_a_remedy(old, new, message):
    with pytest.raises(UserError) as refusal:
        parse_cfg(TEXT.replace(old, new, 1), "my.cfg")
    line = TEXT[: TEXT.index(old)].count("\n") + 1
    assert str(refusal.value).startswith(f"my.cfg, line {line}:") and message in str(refusal.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes=3", "classes=5", "filters=20"),
        ("filters=32", "filters=2000000000", "limit"),
        ("width=64", "width=6400000", "Use 8192"),
    ],
)
def test_sizes_that_cannot_work_are_refused(old, new, message):
    with pytest.raises(UserError, match=rf"my.cfg, line \d+: .*{message}"):
        parse_cfg(TEXT.replace(old, new), "my.cfg")


@pytest.mark.parametrize(
    ("name", "length", "backbone"), [("yolov3", 107, 75), ("yolov3-tiny", 24, 13), ("yolov3-spp", 114, 75)]
)
def test_built_ins_equal_their_cfgs_layer_for_layer(name, length, backbone):
    layers = BUILT_INS[name]()
    assert layers == read_cfg(real_data(f"data/darknet/{name}.cfg")).layers
    assert (len(layers), backbone_length(layers)) == (length, backbone)


def test_the_xnor_cfg_is_refused():
    with pytest.raises(UserError, match=r"line \d+: xnor=1"):
        read_cfg(real_data("data/darknet/yolov3-tiny_xnor.cfg"))


def test_the_summary_gives_darknets_own_totals(cli, model):
    assert "107 layers, 61,949,149 parameters, 65.86 GFLOPs at 416x416" in cli("summary", "yolov3")
    assert "59 layers" in cli("summary", "yolov3-darknet21")
    assert cli("summary", model) == cli("summary", MICRO_CFG)

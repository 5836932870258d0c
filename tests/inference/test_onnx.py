import dataclasses
import shutil
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

import pipeline
from opencv_darknet import opencv_predictor
from pipeline import Detector, UserError
from pipeline.config.schema import ModelConfig
from pipeline.data.shard_reader import ShardSet
from pipeline.data.splits import open_for_calibration
from pipeline.data.storage import Folder
from pipeline.deployment.onnx_graph import as_file, end_to_end_graph
from pipeline.evaluation.detection import detect_all
from pipeline.evaluation.scoring import score_scene
from pipeline.imaging import boxes
from pipeline.imaging.tiling import Tiling
from pipeline.inference import cpu_kernels
from pipeline.inference.onnx_runtime import network_feed
from pipeline.model.specs import AnchorFreeHead
from pipeline.planning.model_design import named_architecture
from pipeline.store.model_card import read_header
from pipeline.store.model_file import save_model
from pipeline.store.onnx_card import read_onnx
from support import code_blocks, lively_network, run


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return pipeline.export(model, tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.fixture(scope="module")
def anchor_free(model, tmp_path_factory):
    card, path = read_header(model).card, tmp_path_factory.mktemp("anchor-free") / "model.safetensors"
    architecture = named_architecture(ModelConfig(name="timm/mobilenetv3_small_050"))  # the default's family
    card = replace(card, architecture=replace(architecture, head=AnchorFreeHead(len(card.classes), 32)))
    save_model(path, card, lively_network(card.architecture, card.size).state_dict())
    return pipeline.export(path, path.with_suffix(".onnx"), size=(96, 64))


def rows_of(found):
    return np.column_stack([found.boxes, found.scores, found.class_ids])


def assert_same_rows(rows, expected, pixels):
    """OpenCV resizes in fixed point, which moves scores a little, and so may swap two or tip one over a threshold."""
    sure = expected[expected[:, 4] > 0.4]
    distances = abs(sure[:, None] - rows)
    same = (distances[..., :4].max(axis=2) <= pixels) & (distances[..., 4] < 0.02) & (distances[..., 5] == 0)
    assert len(sure) and same.any(axis=1).all() and abs(len(rows) - len(expected)) <= 1


def test_every_engine_gives_the_same_ap(model, plain, shards, cli, tmp_path):
    cli("export", model, ".", "--format", "darknet")
    detector = Detector.load(model, device="cpu", precision="fp32", conf=0.001, batch_size=4)
    in_opencv = opencv_predictor(tmp_path / "last.cfg", tmp_path / "last.weights")
    others = Detector.load(plain, conf=0.001), dataclasses.replace(detector, predict=in_opencv)
    figures = [score_scene(detect_all(each, ShardSet(Folder(shards / "val"))))["AP"] for each in (detector, *others)]
    assert figures[0] > 0.2 and figures == pytest.approx([figures[0]] * 3, abs=0.003)
    assert onnx.load(plain).ir_version == 8 and b"site-packages" not in plain.read_bytes()


@pytest.mark.parametrize("head", ["plain", "anchor_free"])
@pytest.mark.parametrize("runtime", ["opencv", "openvino"])
def test_the_plain_file_runs_elsewhere(head, runtime, request, monkeypatch):
    path = request.getfixturevalue(head)
    width, height = read_onnx(path)[0].size
    feed = network_feed(np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8))
    if runtime == "opencv":
        (network := cv2.dnn.readNetFromONNX(str(path))).setInput(feed["images"])
        outputs = network.forward(["boxes", "scores"])
    else:
        monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # It would report the import.
        core = pytest.importorskip("openvino").Core()
        outputs = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed).to_tuple()
    for found, expected in zip(outputs, onnxruntime.InferenceSession(path).run(None, feed), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (1283, 1021)),
        ({}, (40, 50)),
        ({"resize": "stretch"}, (320, 256)),
        ({"tiling": Tiling(0.45, 0.3)}, (347, 271)),
        ({"tiling": Tiling(1.0, 0.2)}, (100, 60)),
    ],
)
def test_the_end_to_end_graph_gives_the_detector_s_boxes(changes, shape, plain, scenes, tmp_path, capfd):
    own, graph = read_onnx(plain)
    (tmp_path / "plain.onnx").write_bytes(as_file(graph, card := replace(own, **changes)))
    graph = end_to_end_graph(graph, card, 0.25, 0.45, 100)
    (tmp_path / "whole.onnx").write_bytes(as_file(graph, replace(card, end_to_end=True)))
    session, detector = onnxruntime.InferenceSession("whole.onnx"), Detector.load("plain.onnx")
    images = [np.asarray(Image.open(path).resize(shape)) for path in sorted(scenes.glob("val/*.jpg"))[:8]]
    pairs = [(np.column_stack(session.run(None, {"image": image})), rows_of(detector(image))) for image in images]
    for number, (rows, expected) in enumerate(pairs):
        if (expected[:, 4] > 0.4).any():
            assert_same_rows(rows, expected, max(1, max(shape) / 300))
            np.testing.assert_array_equal(
                rows_of(Detector.load("whole.onnx", max_detections=100)(images[number])), rows
            )
    assert sum((expected[:, 4] > 0.4).any() for _, expected in pairs) > 2
    assert not len(Detector.load("whole.onnx", conf=1)(images[0])) and "onnxruntime" not in capfd.readouterr().err


def test_the_clients_in_the_docs_find_what_we_do(model, plain, scenes, cli):
    (short, long), client = code_blocks("docs/deployment.md", "python"), {}
    Image.open(scenes / "val/000001.jpg").resize((1283, 1021)).save("photo.jpg")
    expected = rows_of(Detector.load(plain)("photo.jpg"))
    shutil.copy(plain, "model.onnx")
    exec(long, client)
    np.testing.assert_allclose(client["detect"]("photo.jpg"), expected, atol=0.01)

    own, graph = read_onnx(plain)
    with open("model.onnx", "wb") as file:  # noqa: PTH123
        file.write(as_file(graph, replace(own, tiling=Tiling(0.06, 0.75))))
    exec(long, client)
    assert (
        boxes.overlaps(client["detect"]("photo.jpg")[:, :4], Detector.load("model.onnx")("photo.jpg").boxes[:1]).max()
        > 0.8
    )

    cli("export", model, "model.onnx", "--format=onnx", "--end-to-end", "--precision=fp16")
    exec(short, client)
    assert_same_rows(np.column_stack([client[name] for name in ("boxes", "scores", "classes")]), expected, 4)


def test_int8_reports_its_ap_and_eval_and_predict_take_it(model, plain, shards, scenes, cli, tmp_path):
    printed = cli("export", model, "small.onnx", "--format=onnx", "--precision=int8", "--end-to-end", "--data", shards)
    small, original = (pipeline.evaluate(path, shards, precision="auto") for path in ("small.onnx", plain))
    assert f"AP is {small['AP']:.4f} in int8" in printed and small["dtype"] == "int8"
    assert small["AP"] > original["AP"] - 0.03 and b"QuantizeLinear" in (tmp_path / "small.onnx").read_bytes()
    assert "predictions-1" in cli("predict", "small.onnx", scenes / "val/000001.jpg")
    assert "predictions-2" in cli("predict", plain, scenes / "val/000001.jpg")


def test_calibration_takes_validation_images_only_when_there_is_no_training_split(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    assert open_for_calibration(str(copy)).folder.location == str(copy / "train")
    (copy / "train/manifest.json").write_text("{")
    with pytest.raises(UserError, match=r"train/manifest\.json"):
        open_for_calibration(str(copy))
    shutil.rmtree(copy / "train")
    assert open_for_calibration(str(copy)).folder.location == str(copy / "val")


def test_what_an_onnx_file_cannot_do_is_refused(model, plain, refused, tmp_path):
    foreign = onnx.load(plain)
    del foreign.metadata_props[:]
    onnx.save(foreign, "foreign.onnx")
    (tmp_path / "cut.onnx").write_bytes(plain.read_bytes()[:5000])
    for path, options, message in [
        ("foreign.onnx", {}, "not one of our ONNX files"),
        ("cut.onnx", {}, "damaged"),
        (plain, {"size": 96}, "part of its graph"),
        (plain, {"precision": "bf16"}, "part of its graph"),
    ]:
        with pytest.raises(UserError, match=message):
            Detector.load(path, **options)
    assert "Name the .safetensors file" in refused("export", plain, "again.onnx", "--format=onnx")
    assert "--data" in refused("export", model, "m.onnx", "--format=onnx", "--precision=int8")
    assert "--end-to-end" in refused("export", model, "m.onnx", "--format=onnx", "--conf=0.5")
    assert "choose onnx" in refused("export", model, "m", "--format=darknet", "--end-to-end")


def test_onnx_runtime_s_telemetry_is_off_before_it_is_imported():
    check = "import os, sys, pipeline.inference.detector; print(os.environ[sys.argv[1]], 'onnxruntime' in sys.modules)"
    name = "ORT_DISABLE_TELEMETRY"
    assert run(["env", "-u", name, sys.executable, "-c", check, name]).stdout == "1 False\n"


def test_a_torch_without_its_older_exporter_or_its_private_operators_still_predicts(model, scenes, monkeypatch):
    def gone(*_, **__):
        raise AttributeError

    traced = Detector.load(model, device="cpu", precision="fp32")
    monkeypatch.setattr(torch.onnx, "export", gone)
    monkeypatch.setattr(cpu_kernels, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", gone)
    in_torch, photo = Detector.load(model, device="cpu", precision="fp32"), scenes / "val/000001.jpg"
    assert "session_predict" in traced.predict.__qualname__ and in_torch.predict.__qualname__ == "Predictor.predict"
    np.testing.assert_allclose(rows_of(in_torch(photo)), rows_of(traced(photo)), atol=1e-3)
    assert len(Detector.load(model, device="cpu", precision="bf16")(photo))

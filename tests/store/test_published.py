import json
import shutil

import pytest

from pipeline.data import download
from pipeline.filesystem.files import file_sha256
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.parts import split_layers
from pipeline.model.darknet.weights import write_weights
from pipeline.model.network import Network
from pipeline.store import published
from pipeline.store.model_card import model_path, read_header
from servers import FileServer, serving
from support import micro_settings, real_data

WEIGHTS = "yolo-fastest-1.1.weights"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "_TRIES_WITHOUT_PROGRESS", 2)
    return tmp_path / "cache/yolov3/darknet"


@pytest.fixture
def mirror(cache, tmp_path, monkeypatch):
    folder = shutil.copytree(real_data("data/darknet"), tmp_path / "mirror", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with serving(server := FileServer(folder)) as url:
        monkeypatch.setenv("YOLOV3_MIRROR", url)
        yield folder, server


def test_a_name_is_fetched_once_and_gives_the_reference_boxes(mirror, shards, cli, tmp_path):
    folder, server = mirror
    cli("predict", "darknet/yolo-fastest", folder / "dog.jpg")
    found = {row["name"]: row for row in json.loads((tmp_path / "predictions-1/detections.json").read_text())[::-1]}
    assert (
        found["car"]["bbox"] == pytest.approx([454.1, 76.4, 230.5, 104.0], abs=1) and found["dog"]["category_id"] == 18
    )
    assert found["dog"]["bbox"] == pytest.approx([122.9, 220.6, 242.3, 294.7], abs=1)
    settings = [word for word in micro_settings(shards, "run", "train.steps=1") if not word.startswith("model.name")]
    assert "Loaded the network in darknet/yolo-fastest" in cli(
        "train", "quick", *settings, "model.weights=darknet/yolo-fastest"
    )
    assert "131 layers" in cli("summary", "darknet/yolo-fastest") and len(server.requests) == 2


@pytest.mark.parametrize("spoil", [lambda content: content[:-9], lambda content: content[::-1], None])
def test_a_bad_download_leaves_nothing_and_the_file_can_be_put_by_hand(spoil, mirror, cache, refused, cli):
    content = (path := mirror[0] / WEIGHTS).read_bytes()
    path.write_bytes(spoil(content)) if spoil else path.unlink()
    assert f"put it at {cache / WEIGHTS}" in refused("summary", "darknet/yolo-fastest") and not cache.exists()
    cache.mkdir()
    (cache / WEIGHTS).write_bytes(content)
    cli("summary", "darknet/yolo-fastest")


def test_tiny_has_the_published_size_and_the_mask_that_it_was_trained_with(cache, monkeypatch, refused):
    tiny = published.MODELS["darknet/yolov3-tiny"]
    cache.mkdir(parents=True)
    write_weights(Network(split_layers(BUILT_INS["yolov3-tiny"]())[0], (416, 416)), path := cache / tiny.weights.name)
    assert path.stat().st_size == tiny.weights.bytes
    assert "is not the published file" in refused("summary", "darknet/yolov3-tiny")
    stand_in = tiny._replace(weights=tiny.weights._replace(sha256=file_sha256(path)))
    monkeypatch.setitem(published.MODELS, "darknet/yolov3-tiny", stand_in)
    assert "mask=(1, 2, 3)" in repr(read_header(model_path("darknet/yolov3-tiny")).card.architecture.head)
    assert "Did you mean darknet/yolov3-tiny?" in refused("summary", "darknet/yolov3tiny")

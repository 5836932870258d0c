"""16-bit values and transparency, from the dataset to the model file and on to prediction."""

import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detector
from pipeline.data.fitted_tones import fit_tones
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.imaging.images import load_picture
from pipeline.imaging.tones import Tones
from pipeline.store.model_card import read_header
from support import micro_settings, real_data, result_of


def png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


@pytest.mark.parametrize("name", ["thermal", "transparent"])
def test_the_objects_stand_out_in_the_decoded_pixels(name, cli):
    cli("shard", real_data(f"data/exports/{name}"), "out")
    shards = ShardSet(Folder("out/train"))
    pixels = load_picture(next(iter(shards)).image, tones=fit_tones(shards)).pixels.astype(int)
    assert abs(pixels[20:40, 35:65].mean() - pixels[60:, :100].mean()) > 100


def test_twelve_bits_of_colour_keep_their_content():
    colours = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    content = png(colours[..., ::-1].astype(np.uint16) << 4)
    assert np.array_equal(load_picture(content, tones=Tones((0, 4095))).pixels, colours)
    assert np.array_equal(load_picture(content).pixels, np.asarray(Image.open(io.BytesIO(content))))


def test_transparency_shows_the_background_and_older_models_keep_the_stored_colours():
    pixels = np.array([[[200, 0, 0, 255], [200, 0, 0, 51], [200, 0, 0, 0]]], np.uint8)
    assert load_picture(pixels, tones=Tones(background=100)).pixels[0, :, 0].tolist() == [200, 120, 100]
    assert load_picture(pixels).pixels[0, :, 0].tolist() == [200] * 3


@pytest.mark.parametrize(
    ("encode", "tones"),
    [
        (lambda grey, number: 40_000 + 300 * number + grey.astype(np.uint16), Tones(None, 255)),
        (lambda grey, _: np.dstack([0 * grey + 255] * 3 + [grey]), Tones(background=0)),
    ],
    ids=["drifting", "pale"],
)
def test_the_tones_follow_the_data(encode, tones, dataset, cli):
    for number, path in enumerate(sorted((dataset / "val").iterdir())):
        path.write_bytes(png(encode(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), number)))
    cli("shard", dataset, "out")
    assert fit_tones(ShardSet(Folder("out/val"))) == tones


def test_a_narrow_band_of_16_bits_is_learned_scored_and_predicted(dataset, cli, tmp_path):
    for path in dataset.glob("*/*.jpg"):
        path.write_bytes(png(51_300 + cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype(np.uint16) // 2))
    settings = [*micro_settings(tmp_path, "run")[2:], f"data.source={dataset}/annotations/instances_train.json"]
    assert "Chose model.pixel_range=[513" in cli("train", "quick", *settings, "train.steps=300", "optimizer.lr=0.01")
    cli("eval", "run")
    assert result_of(tmp_path / "run", 300)["AP50"] > 0.5

    model, photo = tmp_path / "run/models/last.safetensors", dataset / "val/000001.jpg"
    black, white = read_header(model).card.tones.pixel_range
    assert 51_300 <= black < white <= 51_428
    found = Detector.load(model, conf=0.1)(photo)
    assert len(found) and np.ptp(np.asarray(found.drawn_on(photo))[:, :, 0]) > 100
    cli("train", "quick", *settings, "run.dir=on", f"model.weights={model}", "train.steps=1")
    assert read_header(tmp_path / "on/models/last.safetensors").card.tones.pixel_range == (black, white)
    assert len(json.loads((tmp_path / "run/holdout.json").read_text())) == 13

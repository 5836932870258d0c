import itertools
import shutil

import pytest
import torch

from pipeline.config.load import load_config
from pipeline.data import dataset as dataset_module
from pipeline.data import decoding
from pipeline.data.loader import create_loader
from pipeline.data.shard_reader import ShardSet
from pipeline.data.shard_writer import write_split
from pipeline.data.sources.recognise import read_splits
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.planning.plan import train_dataset
from support import CPU


def batches(folder, *overrides, first_step=0, steps=4, workers=0):
    dataset = train_dataset(
        ShardSet(Folder(folder)), load_config("quick", ["model.size=64", "train.steps=40", *overrides]), 32
    )
    with create_loader(dataset, range(8), first_step, workers, CPU) as opened:
        return list(itertools.islice(opened, steps))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("step", [1, 15, 16, 33, 35])
@pytest.mark.parametrize("tile_scale", [0, 0.7])
def test_resuming_needs_only_the_step(shards, step, tile_scale):
    settings = ["augment.multi_scale=[32,96]", "augment.multi_scale_every_steps=3", f"model.tile_scale={tile_scale}"]
    unbroken = batches(shards / "train", *settings, steps=step + 4)
    assert_same(batches(shards / "train", *settings, first_step=step), unbroken[step:])


def test_the_number_of_tars_changes_nothing(scenes, shards, tmp_path):
    manifest = write_split(read_splits(scenes)[0], tmp_path / "small", "", shard_bytes=30_000)
    assert len(manifest.shards) > 10
    assert_same(batches(tmp_path / "small", steps=20), batches(shards / "train", steps=20))


def test_lanes_and_seeds_draw_differently_even_from_one_image(dataset, edit_labels, cli, tmp_path):
    edit_labels(lambda labels: labels.update(images=labels["images"][:1], annotations=labels["annotations"][:1]))
    cli("shard", dataset, "one")
    images = [batches(tmp_path / "one/train", f"run.seed={seed}", steps=2) for seed in (0, 1)]
    assert len({image.numpy().tobytes() for run in images for batch in run for image in batch.images}) == 32


def test_an_image_is_decoded_once_for_its_four_mosaics(shards, monkeypatch):
    decoded, load = [], dataset_module.load_picture
    monkeypatch.setattr(dataset_module, "load_picture", lambda *arguments: decoded.append(1) or load(*arguments))
    kept = batches(shards / "train", steps=30)
    assert len(decoded) == 131  # A small dataset is decoded once in all.
    decoded.clear()
    monkeypatch.setattr(decoding, "_CACHED_IMAGES", 130)
    assert_same(batches(shards / "train", steps=30), kept)
    assert len(decoded) == 8 * (30 + 6)


def test_multi_scale_keeps_the_shape_and_changes_on_schedule(shards):
    config = load_config("quick", ["model.size=[640,320]", "augment.multi_scale=[320,608]"])
    sizes = [train_dataset(ShardSet(Folder(shards / "val")), config, 32).input_size(step) for step in range(1000)]
    assert {width for width, _ in sizes} == set(range(320, 609, 32))
    assert all(height % 32 == 0 and abs(width - 2 * height) <= 32 for width, height in sizes)
    assert all(size == sizes[step - step % 10] for step, size in enumerate(sizes))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("position", [10, 700], ids=["header", "image"])
def test_an_altered_shard_is_named(shards, tmp_path, workers, position):
    tar = shutil.copytree(shards / "val", tmp_path / "val") / "val-000000.tar"
    content = bytearray(tar.read_bytes())
    content[position] ^= 1
    tar.write_bytes(content)
    with pytest.raises(UserError, match=r"^\S*val-000000.tar is altered"):
        batches(tmp_path / "val", workers=workers)


def test_a_hold_out_shares_no_image_or_box_with_training(shards):
    whole = ShardSet(Folder(shards / "train"))
    train, val = whole.hold_out(0.1)
    assert sorted(sample.labels.image_id for part in (train, val) for sample in part) == list(range(1, 132))
    assert len(val) == 13 and len(train.box_sizes()) == sum(len(sample.labels.annotations) for sample in train)

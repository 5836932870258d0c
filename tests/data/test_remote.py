import itertools
import json
import os
import shutil

import pytest
import torch

from object_stores import s3_environment
from pipeline.config.load import load_config
from pipeline.data import cache
from pipeline.data.loader import create_loader
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.errors import Outage, UserError
from pipeline.planning.plan import train_dataset
from servers import FaultyProxy, FileServer, serving
from support import CPU, LAUNCH, micro_settings, run

FAULTS = [None, None, None, "cut", None, "stall", *[None] * 9, "cut", "cut", *[None] * 20, "stall", "cut"]


def batches(location, *overrides, workers=0, steps=20):
    config = load_config("quick", ["model.size=64", "data.timeout_seconds=2", *overrides])
    dataset = train_dataset(ShardSet(Folder(location, config.data)), config, 32)
    with create_loader(dataset, range(8), 0, workers, CPU) as opened:
        return list(itertools.islice(opened, steps))


def assert_as_from_disk(found, shards):
    torch.testing.assert_close(found, batches(shards / "train"), rtol=0, atol=0)


@pytest.fixture
def bucket(s3):
    return s3.bucket


@pytest.mark.parametrize("workers", [0, 2])
def test_http_gives_the_batches_of_the_disk_through_cuts_and_stalls(shards, workers):
    with serving(server := FileServer(shards)) as url, serving(proxy := FaultyProxy(url, FAULTS)) as faulty:
        assert_as_from_disk(batches(f"{faulty}/train", workers=workers), shards)
    assert sorted(proxy.faults_made) == ["cut"] * 4 + ["stall"] * 2
    assert all(span for path, span in server.requests if path.endswith(".tar"))


@pytest.mark.parametrize("workers", [0, 2])
def test_s3_is_written_and_gives_the_batches_of_the_disk_through_cuts_and_stalls(
    scenes, shards, bucket, use_storage, cli, workers
):
    cli("shard", scenes, f"{bucket}/scenes")
    assert "up to date" in cli("shard", scenes, f"{bucket}/scenes")
    with serving(proxy := FaultyProxy(os.environ["AWS_ENDPOINT_URL"], FAULTS)) as faulty:
        use_storage(s3_environment(faulty))
        assert_as_from_disk(batches(f"{bucket}/scenes/train", workers=workers), shards)
    assert sorted(proxy.faults_made) == ["cut"] * 4 + ["stall"] * 2


def test_an_interrupted_upload_does_not_look_whole_and_is_made_good(
    scenes, bucket, cli, refused, monkeypatch, tmp_path
):
    upload = Folder.upload

    def interrupted(folder, source):
        if source.name == "manifest.json":
            raise KeyboardInterrupt
        upload(folder, source)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "upload", interrupted)
        cli("shard", scenes, f"{bucket}/a", status=130)
    with pytest.raises(UserError, match=r"has no manifest\.json"):
        ShardSet(Folder(f"{bucket}/a/val"))
    cli("shard", scenes, f"{bucket}/a")
    assert len(list(ShardSet(Folder(f"{bucket}/a/val")))) == 21

    (tmp_path / "train-000000.tar").write_text("someone else's")
    Folder(f"{bucket}/b/train").upload(tmp_path / "train-000000.tar")
    assert "not our shards" in refused("shard", scenes, f"{bucket}/b")
    assert "no such bucket" in refused("shard", scenes, "s3://absent/a")


def test_a_server_without_ranges_still_gives_the_same_batches(shards):
    with serving(FileServer(shards, ranges=False)) as url:
        assert_as_from_disk(batches(f"{url}/train"), shards)


def test_giving_up_names_the_shard(shards):
    with (
        serving(FileServer(shards)) as url,
        serving(FaultyProxy(url, [None] + ["cut"] * 999)) as faulty,
        pytest.raises(Outage, match=r"val-000000\.tar could not be reached in 2 tries"),
    ):
        batches(f"{faulty}/val", "data.retries=1", "data.outage_minutes=0")


@pytest.mark.parametrize("spoil", [lambda tar: os.truncate(tar, 30_000), os.unlink], ids=["cut", "missing"])
def test_a_damaged_remote_shard_is_named(shards, spoil, tmp_path):
    spoil(shutil.copytree(shards / "val", tmp_path / "val") / "val-000000.tar")
    with serving(FileServer(tmp_path)) as url, pytest.raises(UserError, match=r"val-000000\.tar"):
        batches(f"{url}/val", "data.retries=0")


def test_the_cache_serves_later_reads_within_its_cap_and_heals(shards, monkeypatch, tmp_path):
    def cached_bytes():
        return sum(path.stat().st_size for path in (tmp_path / "cache").glob("*.chunk"))

    monkeypatch.setattr(cache, "CHUNK_BYTES", 50_000)
    with serving(server := FileServer(shards)) as url:
        batches(f"{url}/val", "data.cache_dir=cache")
        (tmp_path / "cache/mine.txt").write_text("not a chunk")
        assert_as_from_disk(batches(f"{url}/train", "data.cache_dir=cache", "data.cache_gb=0.0002", workers=2), shards)
        assert 100_000 < cached_bytes() <= 200_000 and (tmp_path / "cache/mine.txt").exists()
        for chunk in (tmp_path / "cache").glob("*.chunk"):
            chunk.write_bytes(bytes(50_000))
        for _ in range(2):
            assert_as_from_disk(batches(f"{url}/train", "data.cache_dir=cache", workers=1), shards)
        server.requests.clear()
        assert_as_from_disk(batches(f"{url}/train", "data.cache_dir=cache"), shards)
    assert not [path for path, _ in server.requests if path.endswith(".tar")]


def test_a_signed_url_trains_and_its_secret_is_kept_nowhere(shards, cli, refused, tmp_path):
    signature = "sig=hunter2%2Fa+b%3D&se=1"
    with serving(FileServer(shards, signature)) as url:
        settings = [*micro_settings(shards, "run")[2:], "tracking.mode=offline"]
        done = run([*LAUNCH, f"data.source={url}?{signature}", *settings])
        printed = done.stdout + done.stderr + cli("train", "quick", f"data.train={url}/train?{signature}", "--dry-run")
        printed += refused("train", "quick", f"data.train={url}/train?sig=hunter2-expired")
        printed += refused("train", "quick", f"data.train={url}/absent?{signature}")
        printed += refused("train", "quick", f"data.train={url.replace('//', '//me:hunter2@')}/train")
        assert "--data URL" in refused("eval", "run")
        assert "is not the data of" in refused("eval", "run", "--data", f"{url}/train?{signature}")
        printed += cli("eval", "run", "--data", f"{url}/val?{signature}")
    assert "was refused" in printed and "hunter2" not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "AP" in json.loads((tmp_path / "run/eval/step-12/metrics.json").read_text())


def test_other_schemes_are_refused(scenes, refused):
    assert "not supported" in refused("train", "quick", "data.train=ftp://127.0.0.1/train")
    assert "cannot be written" in refused("shard", scenes, "http://127.0.0.1/shards")

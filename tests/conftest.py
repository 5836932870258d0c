import json
import os
import shutil
from pathlib import Path

# Before torch loads. Tests run side by side, and must not use anyone's W&B account.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would ask PyPI for its newest version.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that use ONNX Runtime without us
os.environ["WANDB_MODE"] = "offline"
os.environ.pop("SLURM_JOB_NODELIST", None)  # Inside an allocation, local nodes would become its nodes.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"

import hypothesis
import pytest

from object_stores import s3_environment, s3_server
from pipeline.cli import main
from pipeline.data.scenes import write_scenes
from pipeline.filesystem import buckets, remote
from support import micro_settings, real_data

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def own_cache_of_compiled_code(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and give what it printed."""

    def call(*arguments, status=0):
        capsys.readouterr()
        returned = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert returned == status, printed
        return printed.out + printed.err

    return call


@pytest.fixture
def refused(cli):
    """Run a command that must fail with exactly one message, and give that."""

    def call(*arguments):
        printed = cli(*arguments, status=1)
        assert printed.count("error: ") == 1
        return printed.partition("error: ")[2]

    return call


@pytest.fixture
def use_storage(monkeypatch):
    """Point this process and its children at an emulator."""

    def use(variables):
        for name, value in (variables | {"YOLOV3_HOLD_SECONDS": "2"}).items():
            monkeypatch.setenv(name, value)
        remote._file_system.cache_clear()

    yield use
    buckets.write_guards.clear()


@pytest.fixture
def s3(use_storage):
    with s3_server() as server:
        use_storage(s3_environment(server.endpoint))
        yield server


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(folder, {"train": 131, "val": 21})
    return folder


@pytest.fixture(scope="session")
def shards(scenes):
    assert main(["shard", str(scenes), str(scenes.parent / "shards")]) == 0
    return scenes.parent / "shards"


@pytest.fixture
def dataset(scenes, tmp_path):
    """A copy of the scenes that a test may spoil."""
    return shutil.copytree(scenes, tmp_path / "dataset")


@pytest.fixture
def edit_labels(dataset):
    def edit(change, split="train"):
        path = dataset / "annotations" / f"instances_{split}.json"
        labels = json.loads(path.read_text())
        change(labels)
        path.write_text(json.dumps(labels))
        return path

    return edit


@pytest.fixture(scope="session")
def trained_run(shards):
    folder = shards.parent / "trained"
    settings = micro_settings(shards, folder, "train.steps=400", "optimizer.lr=0.01", "eval.every_steps=200")
    assert main(["train", "quick", *settings]) == 0
    return folder


@pytest.fixture(scope="session")
def model(trained_run):
    return trained_run / "models" / "last.safetensors"


@pytest.fixture(scope="session")
def fastest(tmp_path_factory):
    """yolo-fastest-1.1, a real COCO model, imported."""
    folder, path = real_data("data/darknet"), tmp_path_factory.mktemp("fastest") / "fastest.safetensors"
    files = [folder / "yolo-fastest-1.1.cfg", folder / "yolo-fastest-1.1.weights", path]
    assert main(["import", *map(str, files), "--names", str(folder / "coco.names")]) == 0
    return path


@pytest.fixture
def run_dir(trained_run, tmp_path):
    """A copy of the trained run that a test may change."""
    return shutil.copytree(trained_run, tmp_path / "run")

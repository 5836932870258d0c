import resource
import shutil
import signal

import pytest
import safetensors.torch
import torch

from pipeline.errors import UserError
from pipeline.runtime.distributed import World
from pipeline.store.checkpoints import CheckpointWriter, load_checkpoint, newest_checkpoint
from pipeline.store.model_card import read_header
from pipeline.store.model_file import load_model
from pipeline.store.run_folder import RunFolder
from support import CPU


@pytest.fixture
def writer(model, tmp_path):
    return CheckpointWriter(tmp_path, read_header(model).card, World(CPU))


@pytest.mark.parametrize("record", [False, True])
def test_a_late_write_of_an_earlier_trainer_pushes_out_no_checkpoint(writer, tmp_path, record):
    def save(step):
        writer.save(step, {"w": torch.zeros(2)}, keep=2)
        writer.wait()
        return sorted(path.name for path in tmp_path.iterdir())

    save(4), save(5)
    (tmp_path / "step-6").mkdir()
    shutil.copy(next((tmp_path / "step-5").glob("*.json" if record else "*.safetensors")), tmp_path / "step-6")
    assert save(7) == ["step-5", "step-6", "step-7"]
    assert save(8) == ["step-7", "step-8"]


def test_a_background_save_holds_the_values_of_its_own_step(writer, tmp_path):
    live = torch.zeros(2_000_000)
    for step in (1, 2, 3):
        writer.save(step, {"w": live.fill_(step)}, keep=2)
        live.fill_(-1)
    writer.wait()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-2", "step-3"]
    shutil.rmtree(tmp_path / "step-3")
    load_checkpoint(newest_checkpoint(tmp_path), {"w": live})
    assert (live == 2).all()


@pytest.mark.parametrize("names", ["a", "abc"])
def test_keys_are_compared_both_ways(names, writer, tmp_path):
    writer.save(1, {name: torch.ones(1) for name in "ab"}, keep=2)
    writer.wait()
    with pytest.raises(UserError, match="on one side only"):
        load_checkpoint(newest_checkpoint(tmp_path), {name: torch.ones(1) for name in names})


def test_a_failed_save_is_reported_and_the_last_good_one_survives(writer, tmp_path):
    writer.save(1, {"w": torch.ones(1_000_000)}, keep=2)
    writer.wait()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        writer.save(2, {"w": torch.ones(1_000_000)}, keep=2)
        with pytest.raises(UserError, match="step 2 could not be written"):
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert newest_checkpoint(tmp_path).step == 1 and len(list(tmp_path.iterdir())) == 1


def test_with_no_whole_checkpoint_a_run_does_not_quietly_start_again(writer, tmp_path):
    writer.save(1, {"w": torch.ones(1)}, keep=2)
    writer.wait()
    next(tmp_path.glob("step-1/rank-0-*")).unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        newest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "does not match its hash"),
        (lambda content: content.replace(b"circle", b"circus"), "does not match its hash"),
        (lambda content: content.replace(b'"version":"2"', b'"version":"3"'), "format version 3"),
        (lambda _: safetensors.torch.save({"w": torch.ones(1)}), "not one of our model files"),
        (lambda _: b"cbuiltins\nprint\n(S'a pickle'\ntR.", "not one of our model files"),
    ],
)
def test_a_model_file_that_is_not_whole_or_not_ours_is_refused(spoil, message, model, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(spoil(model.read_bytes()))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path / "m.safetensors")


def test_forgetting_a_result_clears_what_a_kill_left_of_the_last_try(tmp_path):
    for name in ("step-5", ".partial-step-5-old-1", "step-50", ".partial-step-50-old-1"):
        (tmp_path / "eval" / name).mkdir(parents=True)
    RunFolder(tmp_path).forget_result(5)
    assert sorted(path.name for path in (tmp_path / "eval").iterdir()) == [".partial-step-50-old-1", "step-50"]

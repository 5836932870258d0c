"""Real torchrun jobs."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from support import YOLOV3, assert_same_weights, logged_steps, micro_settings, run, torchrun, wait_for


def test_batches_and_gradients_are_the_same_on_1_2_3_and_4_ranks(shards, tmp_path):
    settings = micro_settings(
        shards, "run", "train.batch_size=7", "train.steps=25", "train.precision=fp32", "augment.multi_scale=[48,80]"
    )
    probes = {}
    for ranks in (1, 2, 3, 4):
        run(torchrun(ranks, Path(__file__).with_name("probe_ranks.py"), tmp_path, *settings))
        probes[ranks] = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    alone = probes[1][0]
    assert [len(batch) for batch in alone["quick", 0]] == [7] * 25
    for saved in probes.values():
        for workers in (0, 2):
            batches = [[sample for rank in saved for sample in rank["quick", workers][step]] for step in range(25)]
            torch.testing.assert_close(batches, alone["quick", 0], rtol=0, atol=0)
        for rank in saved:
            for recipe in ("quick", "classic", "paper"):
                torch.testing.assert_close(rank[recipe], alone[recipe], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_resumed_job_ends_with_the_weights_of_an_unbroken_one(ranks, shards, tmp_path):
    def train(name):
        # Enough gradients for DDP to use several buckets.
        settings = ["model.name=yolov3-tiny", "train.steps=6", "checkpoint.every_steps=3", "tracking.every_steps=1"]
        return run(torchrun(ranks, "-m", "pipeline", "train", "quick", *micro_settings(shards, name, *settings))).stdout

    train("unbroken")
    sizes = [path.stat().st_size for path in (tmp_path / "unbroken/checkpoints/step-3").glob("*.distcp")]
    assert len(sizes) == ranks and max(sizes) < 1.1 * min(sizes)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-6*", "last.*"))
    assert "Resuming from step 3" in train("resumed")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")
    assert logged_steps(tmp_path / "resumed") == [1, 2, 3, 4, 5, 6]


def test_a_run_that_is_stopped_then_killed_ends_like_an_unbroken_one(shards, tmp_path, refused):
    def command(name, workers):
        settings = ["train.steps=150", "checkpoint.every_steps=7", "tracking.every_steps=1", f"data.workers={workers}"]
        return ["train", "quick", *micro_settings(shards, name, *settings)]

    run([*YOLOV3, *command("unbroken", 0)])
    for step, stop, status in ((20, signal.SIGTERM, 130), (60, signal.SIGKILL, -9)):
        with subprocess.Popen([*YOLOV3, *command("broken", 2)], stdout=subprocess.DEVNULL) as trainer:
            wait_for(lambda step=step: len(logged_steps(tmp_path / "broken")) >= step)
            trainer.send_signal(signal.SIGSTOP)
            assert "Another trainer" in refused(*command("broken", 0))
            trainer.send_signal(stop)
            trainer.send_signal(signal.SIGCONT)
            assert trainer.wait(60) == status
    assert "Resuming from step" in run([*YOLOV3, *command("broken", 1)]).stdout
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    assert logged_steps(tmp_path / "broken") == list(range(1, 151))
    assert not list((tmp_path / "broken").rglob(".partial-*"))

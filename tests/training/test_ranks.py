"""Real torchrun jobs."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from pipeline.model.darknet.parts import join_layers, split_layers
from pipeline.model.specs import Dropout
from pipeline.store.model_file import load_model, save_model
from pipeline.tracking.metrics_log import read_rows
from support import MICRO_CFG, YOLOV3, assert_same_weights, logged_steps, micro_settings, run, torchrun, wait_for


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
    shares = [tmp_path.glob(f"unbroken/checkpoints/step-3/rank-{rank}-*") for rank in range(ranks)]
    sizes = [sum(path.stat().st_size for path in share) for share in shares]
    assert 0 < max(sizes) < 1.1 * min(sizes)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-6*", "last.*"))
    assert "Resuming from step 3" in train("resumed")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")
    assert logged_steps(tmp_path / "resumed") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_frozen_start_resumes_exactly_from_before_and_after_its_end(model, shards, tmp_path):
    def train(name):
        settings = [f"model.weights={model}", "train.freeze_until=0.5", "train.steps=6", "train.micro_batch_size=2"]
        saving = ["checkpoint.every_steps=2", "checkpoint.keep=3", "eval.every_steps=1"]
        return run(torchrun(3, "-m", "pipeline", "train", "quick", *micro_settings(shards, name, *settings, *saving)))

    train("unbroken")
    parent = load_file(model)
    for step, frozen_parts in ((3, {"backbone"}), (4, set())):
        weights = load_file(f"unbroken/models/step-{step}.safetensors")
        changed = {name.partition(".")[0] for name in parent if not torch.equal(parent[name], weights[name])}
        assert changed == {"backbone", "neck", "head"} - frozen_parts
    for step in (2, 4):
        later = shutil.ignore_patterns("last.*", *(f"step-{number}*" for number in range(step + 1, 7)))
        shutil.copytree(tmp_path / "unbroken", tmp_path / f"from-{step}", ignore=later)
        assert f"Resuming from step {step}" in train(f"from-{step}").stdout
        assert_same_weights(tmp_path / "unbroken", tmp_path / f"from-{step}")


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


def test_a_run_goes_from_2_ranks_to_1_to_3_like_an_unbroken_one(model, shards, tmp_path):
    def train(name, ranks, *more):
        exact = ["optimizer.name=sgd", "optimizer.lr=0.01", "train.precision=fp32", "train.freeze_batch_norm=true"]
        often = ["checkpoint.every_steps=1", "checkpoint.keep=10", "tracking.every_steps=1"]
        settings = micro_settings(
            shards, name, "train.steps=10", "model.weights=start.safetensors", *exact, *often, *more
        )
        return run(torchrun(ranks, "-m", "pipeline", "train", "quick", *settings)).stdout

    # Dropout draws by rank, so it is left out.
    card, network = load_model(model)
    layers = tuple(Dropout(0) if isinstance(layer, Dropout) else layer for layer in join_layers(card.architecture))
    save_model(
        tmp_path / "start.safetensors", replace(card, architecture=split_layers(layers)[0]), network.state_dict()
    )
    train("unbroken", 2)
    moved = shutil.copytree(tmp_path / "unbroken", tmp_path / "moved")
    for step, ranks, micro_batch in ((3, 1, 3), (6, 3, 2)):
        for later in range(step + 1, 11):
            shutil.rmtree(moved / f"checkpoints/step-{later}")
        assert f"Resuming from step {step}" in train("moved", ranks, f"train.micro_batch_size={micro_batch}")
    expected, found = (load_file(tmp_path / name / "models/last.safetensors") for name in ("unbroken", "moved"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert max((found[name] - tensor).abs().max() for name, tensor in network.state_dict().items()) > 1e-3
    losses = [[row["loss"] for row in read_rows(tmp_path / name / "metrics.jsonl")] for name in ("unbroken", "moved")]
    assert (
        losses[1] == pytest.approx(losses[0], rel=1e-4) and len(set(losses[0])) == 10
    )  # So the batches were the same.


@pytest.mark.slow
def test_two_compiled_ranks_resume_and_match_eager_ones_over_sizes_and_micro_batches(shards, tmp_path):
    def train(name, *more):
        smooth = ["optimizer.name=sgd", "optimizer.lr=0.01", "train.precision=fp32", "model.name=plain.cfg"]
        varied = ["augment.multi_scale=[48,64]", "augment.multi_scale_every_steps=1", "train.micro_batch_size=2"]
        often = ["train.steps=6", "checkpoint.every_steps=3", "tracking.every_steps=1"]
        settings = micro_settings(shards, name, *smooth, *varied, *often, *more)
        return run(torchrun(2, "-m", "pipeline", "train", "quick", *settings)).stdout

    # The compiler's dropout draws other numbers.
    (tmp_path / "plain.cfg").write_text(re.sub(r"probability\s*=.*", "probability=0", MICRO_CFG.read_text()))
    train("eager")
    assert "Compiled in" in train("compiled", "train.compile=true")
    shutil.copytree(tmp_path / "compiled", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-6*", "last.*"))
    assert "Resuming from step 3" in train("resumed", "train.compile=true")
    assert_same_weights(tmp_path / "compiled", tmp_path / "resumed")
    eager, compiled = (load_file(tmp_path / name / "models/last.safetensors") for name in ("eager", "compiled"))
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)

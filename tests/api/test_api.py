import json
import logging
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import pipeline
from support import assert_same_weights, logged_steps, micro_overrides


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002
    return handlers, generators, list(logging.getLogger("pipeline").handlers), Path.cwd()


def test_a_thread_trains_on_two_nodes_stops_early_and_resumes_exactly(shards, caplog, capfd, tmp_path):
    def train(name, on_step=None):
        overrides = micro_overrides(shards, name) | {"train.steps": np.int64(40), "model.size": (96, 64)}
        return thread.submit(pipeline.train, "quick", overrides, nodes=2, on_step=on_step).result()

    caplog.set_level(logging.INFO, "pipeline")
    before, rows = process_state(), []
    with ThreadPoolExecutor(1) as thread:
        stopped = train("run", lambda row: rows.append(row) or row["step"] == 20)
        assert not stopped.finished and stopped.history == rows and [row["step"] for row in rows] == [10, 20]
        assert stopped.best_model.exists() and (stopped.path / "checkpoints/step-20").exists()
        resumed, unbroken = train("run", lambda row: 1), train("unbroken")  # Only True stops it.
    assert resumed.finished and logged_steps(resumed.path) == [10, 20, 30, 40] and resumed.path == tmp_path / "run"
    assert_same_weights(resumed.path, unbroken.path)
    assert "2 ranks" in caplog.text and "Resuming from step 20" in caplog.text
    assert process_state() == before and capfd.readouterr().out == ""


def test_an_exception_in_on_step_saves_and_reaches_the_caller(shards, tmp_path):
    with pytest.raises(ZeroDivisionError):
        pipeline.train("quick", micro_overrides(shards, "run", "train.steps=1000000"), on_step=lambda row: 1 / 0)
    assert (tmp_path / "run/checkpoints/step-10/checkpoint.json").exists()
    assert not [child for child in psutil.Process().children(recursive=True) if "pipeline" in child.cmdline()]


def test_a_workers_mistake_is_an_exception(shards):
    with pytest.raises(pipeline.UserError, match=r"^Training diverged"):
        pipeline.train("quick", micro_overrides(shards, "run", "optimizer.name=sgd", "optimizer.lr=1e30"))


def test_evaluate_export_and_predict_agree_with_the_commands_and_leave_the_process_alone(run_dir, scenes, cli):
    before, run = (process_state(), dict(os.environ)), pipeline.Run(run_dir)
    scores = pipeline.evaluate(run)
    assert scores == json.loads((run_dir / "eval/step-400/metrics.json").read_text()) and scores["AP50"] > 0.5
    assert pipeline.evaluate(run.best_model, data=scenes) == scores
    assert pipeline.evaluate(run.best_model, data=scenes, conf=1)["AP"] == 0
    assert (pipeline.export(run.best_model, "out", format="darknet") / "best.weights").exists()
    assert len(pipeline.Detector.load(run.best_model)(scenes / "val/000001.jpg"))
    assert (process_state(), dict(os.environ)) == before
    assert f"Best: AP {scores['AP']:.4f}" in cli("eval", run_dir)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: pipeline.train("quick", {"train.epoch": 1}), "Did you mean 'train.epochs'"),
        (lambda _: pipeline.train("quick", {"augment.custom": print}), "Name code by its import path"),
        (lambda _: pipeline.train("quick", nodes=0), "nodes cannot be '0'"),
        (lambda _: pipeline.train(), "no data to train on"),
        (lambda _: pipeline.evaluate("nowhere"), "no such run folder"),
        (pipeline.evaluate, "a model file with `data`"),
        (lambda model: pipeline.evaluate(model, "data", confs=0.5), "Did you mean conf?"),
        (lambda model: pipeline.export(model, "out", format="tflite"), "Use onnx or darknet"),
    ],
)
def test_mistakes_raise(call, message, model):
    with pytest.raises(pipeline.UserError, match=message):
        call(model)

"""The real W&B client, against a stand-in for its server."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import serving
from support import LAUNCH, ROOT, YOLOV3, logged_steps, micro_settings, result_of, run, wait_for
from wandb_server import WandbServer


@pytest.fixture
def server():
    with serving(server := WandbServer()):
        yield server


@pytest.fixture
def online(server, tmp_path):
    return server.environment(tmp_path)


def job(server, kind):
    return next((found for found in server.runs.values() if found.described.get("jobType") == kind), None)


def steps(found, key="loss"):
    return [row["step"] for row in found.history if key in row] if found else []


def hold_up(trainer):
    """The client sends its rows every 15 s, and training at full speed could end sooner."""
    trainer.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    trainer.send_signal(signal.SIGCONT)


def test_a_killed_resumed_and_partly_offline_run_is_whole_after_a_sync(server, online, shards, tmp_path):
    def train(mode):
        settings = ["train.steps=1200", "train.batch_size=2", "checkpoint.every_steps=100", f"tracking.mode={mode}"]
        settings += ["eval.every_steps=300"]
        return [*YOLOV3, "train", "quick", *micro_settings(shards, "run", *settings)]

    with subprocess.Popen(train("auto"), env=online) as trainer:
        wait_for(lambda: len(logged_steps(tmp_path / "run")) > 12)
        wait_for(lambda: hold_up(trainer) or steps(job(server, "train")))
        trainer.kill()
    reached = max(len(logged_steps(tmp_path / "run")), 31)
    with subprocess.Popen(train("auto"), env=online) as trainer:
        wait_for(lambda: len(logged_steps(tmp_path / "run")) > reached + 1)
        trainer.terminate()
    assert job(server, "train").state == "preempted"
    run([*YOLOV3, "eval", "run"], env=online)

    reached = len(logged_steps(tmp_path / "run"))
    with subprocess.Popen(train("offline"), env=online) as trainer:
        wait_for(lambda: len(logged_steps(tmp_path / "run")) > reached + 1)
        trainer.send_signal(signal.SIGSTOP)
        try:
            run([*YOLOV3, "sync", "run"], env=online)
        finally:
            trainer.send_signal(signal.SIGCONT)
    assert job(server, "train").state == "preempted"
    run([*YOLOV3, "eval", "run"], env=online)

    for _ in range(2):
        done = run([*YOLOV3, "sync", "run"], env=online)
        assert steps(job(server, "train")) == list(range(10, 1201, 10))
        assert steps(job(server, "eval"), "AP") == list(range(300, 1201, 300))
        assert [found.state for found in server.runs.values()] == ["finished"] * 2
    assert "Sent 0 rows of metrics and 0 results" in done.stdout and "WARNING" not in done.stderr
    assert any("per_class" in name for name in server.files)
    assert not [name for name in server.files if name.endswith((".jpg", ".safetensors"))]

    server.refusal = 401
    assert "W&B did not take the run" in run([*YOLOV3, "sync", "run"], env=online, status=1).stderr


def test_a_diverged_run_has_failed_and_nothing_names_the_machine(server, online, shards):
    settings = micro_settings(shards, "run", "tracking.mode=auto", "optimizer.name=sgd", "optimizer.lr=1e30")
    run([*YOLOV3, "train", "quick", *settings], env=online, status=1)
    assert job(server, "train").state == "failed"
    assert not job(server, "train").described.get("host")
    for private in (f'"{socket.gethostname()}"', sys.prefix, "__main__", "-m pipeline"):
        assert private.encode() not in b"".join(server.received)


def test_pictures_and_the_model_arrive_when_they_are_asked_for(server, online, shards, model, tmp_path):
    asked = ["tracking.mode=auto", "tracking.upload_images=true", "tracking.upload_model=true", "eval.iou=1"]
    run([*YOLOV3, "train", "quick", *micro_settings(shards, "run", f"model.weights={model}", *asked)], env=online)
    assert "warning" not in run([*YOLOV3, "eval", "run"], env=online).stderr
    (artifact,) = (found for found in server.artifacts if found["artifactTypeName"] == "model")
    uploaded = server.files[f"/artifacts/{server.artifacts.index(artifact)}/model.safetensors"]
    assert artifact["committed"] and uploaded == (tmp_path / "run/models/best.safetensors").read_bytes()
    assert any("worst_images" in name and name.endswith(".jpg") for name in server.files)


def test_the_stop_button_ends_a_batch_job_for_good(server, online, shards, tmp_path):
    for name, answer in (("squeue", "echo RUNNING"), ("scontrol", f"touch {tmp_path}/requeued")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}")
        (tmp_path / name).chmod(0o755)
    in_a_job = online | {"SLURM_JOB_ID": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    settings = micro_settings(shards, "run", "tracking.mode=auto", "train.steps=1000000")
    with subprocess.Popen([*LAUNCH, "--batch-job", *settings], env=in_a_job) as launcher:
        try:
            wait_for(lambda: steps(job(server, "train")))
            job(server, "train").is_stopped = True
            assert launcher.wait(100) == 130
        finally:
            launcher.terminate()
    assert not (tmp_path / "requeued").exists() and job(server, "train").state == "killed"
    assert list(tmp_path.glob("run/checkpoints/step-*"))


def test_a_sweeps_trials_report_their_ap(server, online, shards, tmp_path):
    def trial(name):
        settings = micro_settings(shards, "", "tracking.mode=auto")
        command = [sys.executable, ROOT / "launch/train.py", "--recipe=quick", *settings]
        run(command, env=online | {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": name})
        (folder,) = tmp_path.glob(f"runs/*/{name}")
        assert [row["AP"] for row in server.runs[name].history if "AP" in row] == [result_of(folder, 12)["AP"]]
        assert steps(server.runs[name]) == [10, 12] and server.runs[name].state == "finished"
        shutil.rmtree(folder)

    with ThreadPoolExecutor(2) as agents:
        list(agents.map(trial, [f"trial{number}" for number in range(int(os.environ.get("YOLOV3_TEST_TRIALS", "1")))]))

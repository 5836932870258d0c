"""A fault that passes must not end a job, and an exit must not lose sound weights."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from servers import FileServer, serving
from support import LAUNCH, ROOT, YOLOV3, assert_same_weights, is_alive, logged_steps, micro_settings, run, wait_for

NAN_AND_STOP_AT_STEP_6 = """
import os, signal, sys, torch
from pipeline.cli import main

total_norm, steps = torch.nn.utils.get_total_norm, []
def spoilt(gradients):
    steps.append(1)
    if len(steps) == 6:
        os.kill(os.getpid(), signal.SIGTERM)
        return torch.tensor(torch.nan)
    return total_norm(gradients)
torch.nn.utils.get_total_norm = spoilt
sys.exit(main(sys.argv[1:]))
"""
CRASH_IN_STEP_7 = """
import sys, torch
from pipeline.cli import main

backward, steps = torch.Tensor.backward, []
torch.Tensor.backward = lambda loss: steps.append(1) or (1 / 0 if len(steps) == 7 else backward(loss))
main(sys.argv[1:])
"""


@pytest.fixture
def launch(shards, tmp_path):
    """Start an endless job, and give its launcher once it trains. What it prints goes to the file `printed`."""
    launchers = []

    def start(*more):
        with (tmp_path / "printed").open("w") as log:
            command = [*LAUNCH, *micro_settings(shards, "run", "train.steps=1000000", *more)]
            launchers.append(psutil.Popen(command, stdout=log, stderr=log))
        wait_for(lambda: len(logged_steps(tmp_path / "run")) > 2 or launchers[0].poll())
        return launchers[0]

    yield start
    for process in [
        found for launcher in filter(is_alive, launchers) for found in (*launcher.children(True), launcher)
    ]:
        process.kill()


def test_a_job_waits_for_its_shard_server_saves_meanwhile_and_can_be_stopped(launch, shards, tmp_path):
    with serving(server := FileServer(shards)) as url:
        launcher = launch(f"data.train={url}/train", "data.retries=0", "run.timeout_seconds=10", "--nodes=2")
        server.is_away = True
        time.sleep(14)
        assert launcher.poll() is None and list(tmp_path.glob("run/checkpoints/step-*"))
        reached, server.is_away = len(logged_steps(tmp_path / "run")), False
        wait_for(lambda: len(logged_steps(tmp_path / "run")) > reached + 1)
        server.is_away = True
        time.sleep(4)
        launcher.terminate()
        assert launcher.wait(60) == 130
    printed = (tmp_path / "printed").read_text()
    assert "has been away for" in printed and printed.count("2 ranks") == 1
    assert (tmp_path / f"run/checkpoints/step-{re.search(r'Stopped at step (.*?)[.]', printed)[1]}").exists()


def test_after_a_long_outage_the_job_is_started_again(launch, shards, tmp_path):
    with serving(server := FileServer(shards)) as url:
        launcher = launch(f"data.train={url}/train", "data.retries=0", "data.outage_minutes=0.01")
        server.is_away = True
        wait_for(lambda: "could not be reached" in (tmp_path / "run/logs/node-0.log").read_text())
        reached, server.is_away = logged_steps(tmp_path / "run")[-1], False
        wait_for(lambda: launcher.poll() or "Resuming" in (tmp_path / "printed").read_text())
    assert int(re.search(r"Resuming from step (\d+)", (tmp_path / "printed").read_text())[1]) >= reached


def test_stale_file_handles_are_ridden_out(shards, cli, tmp_path):
    def train(folder):
        often = ["train.steps=120", "checkpoint.every_steps=10", "eval.every_steps=7", "tracking.every_steps=1"]
        return ["train", "quick", *micro_settings(disk / "shards", folder, *often)]

    shutil.copytree(shards, (disk := tmp_path / "disk") / "shards")
    cli(*train("unbroken"))
    flaky = os.environ | {"PYTHONPATH": str(ROOT / "tests/flaky_disk"), "FLAKY_DISK": str(disk)}
    with subprocess.Popen([*YOLOV3, *train(disk / "run")], env=flaky) as trainer:
        for step in (5, 30, 55, 80):
            wait_for(lambda step=step: trainer.poll() is not None or len(logged_steps(disk / "run")) >= step)
            (disk / "away").touch()
            time.sleep(0.6)
            (disk / "away").unlink()
    assert trainer.returncode == 0 and logged_steps(disk / "run") == list(range(1, 121))
    assert_same_weights(tmp_path / "unbroken", disk / "run")


def test_a_crash_saves_the_last_whole_step(shards, cli, tmp_path):
    cli("train", "quick", *micro_settings(shards, "unbroken"))
    run([sys.executable, "-c", CRASH_IN_STEP_7, "train", "quick", *micro_settings(shards, "run")], status=1)
    assert "Resuming from step 6" in cli("train", "quick", *micro_settings(shards, "run"))
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")


def test_a_non_finite_step_still_saves_what_is_due(shards, tmp_path):
    command = [
        sys.executable,
        "-c",
        NAN_AND_STOP_AT_STEP_6,
        "train",
        "quick",
        *micro_settings(shards, "run", "eval.every_steps=6"),
    ]
    assert "Stopped at step 6" in run(command, status=130).stdout
    assert (tmp_path / "run/checkpoints/step-6").exists() and (tmp_path / "run/models/step-6.safetensors").exists()


def test_with_a_stuck_rank_the_nodes_wait_past_the_grace_and_a_second_ctrl_c_does_not(launch, tmp_path):
    launcher = launch("run.timeout_seconds=20")
    _node, agent, worker = family = launcher.children(recursive=True)
    assert int(re.search(r"join_timeout=(\d+)", " ".join(agent.cmdline()))[1]) > 20 + 120
    worker.suspend()
    launcher.send_signal(signal.SIGINT)
    time.sleep(2)
    assert "Press Ctrl-C again" in (tmp_path / "printed").read_text() and launcher.poll() is None
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(30) == 130
    wait_for(lambda: not any(map(is_alive, family)), seconds=20)


def test_a_recipes_secret_is_on_no_command_line(shards, tmp_path):
    seen = set()
    with serving(FileServer(shards, "sig=hunter3")) as url:
        (tmp_path / "mine.yaml").write_text(f"data:\n  source: {url}?sig=hunter3")
        command = ["mine.yaml" if word == "quick" else word for word in LAUNCH]
        with psutil.Popen([*command, *micro_settings(shards, "run")[2:]]) as launcher:
            while launcher.poll() is None:
                seen |= {" ".join(found.info["cmdline"] or []) for found in psutil.process_iter(["cmdline"])}
                time.sleep(0.2)
    with_url = [line for line in seen if url in line]
    assert launcher.returncode == 0 and len(with_url) >= 3 and not any("hunter3" in line for line in with_url)

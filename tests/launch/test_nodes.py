"""`make train` and its launcher, with real torchrun agents."""

import ipaddress
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from local_nodes import Layout, share_machine
from pipeline.errors import UserError
from support import ROOT, logged_steps, micro_settings, real_data, run, wait_for

LAUNCH = [sys.executable, ROOT / "launch/train.py", "--recipe=quick"]


def make_train(*variables, status=0):
    # -o keeps make from installing: the tests' own environment serves.
    environment = [f"BIN={os.path.dirname(sys.executable)}", "-o", ".venv/.installed"]  # noqa: PTH120
    return run(["make", "-C", ROOT, "train", *environment, *variables], status=status)


@contextmanager
def endless_job(shards, run_dir):
    """Gives the launcher and all its processes once it trains, and checks afterwards that none is left."""
    settings = micro_settings(shards, run_dir, "train.steps=1000000", "data.workers=1", "tracking.mode=offline")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with psutil.Popen([*LAUNCH, "--nodes=2", *settings], **options) as launcher:
        family = [launcher]
        try:
            wait_for(lambda: len(logged_steps(run_dir)) >= 3 and list(run_dir.glob("wandb/offline-run-*")))
            family += launcher.children(recursive=True)
            yield launcher, family
            wait_for(lambda: not any(map(is_alive, family)), seconds=60)
        finally:
            for process in filter(is_alive, family):
                process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_cores_and_gpus_are_shared_without_overlap():
    assert share_machine(2, None, [], 9) == Layout([[], []], 4)
    assert share_machine(2, None, list("01234"), 32) == Layout([["0", "1"], ["2", "3"]], 8)
    assert share_machine(2, None, ["GPU-a"], 8) == Layout([["GPU-a"]], 8)
    assert share_machine(3, 0, ["0"], 2) == Layout([[], [], []], 1)
    with pytest.raises(UserError, match="needs 4 GPUs, and 3"):
        share_machine(2, 2, list("012"), 8)


def test_the_demo_learns_on_two_nodes(tmp_path):
    run_dir = tmp_path / "it's a $run"
    printed = make_train(
        "NODES=2", "GPUS=0", f"RUN={run_dir}", f"ARGS=data.shards_dir={tmp_path} 'tracking.name=a b'"
    ).stdout
    assert "2 ranks" in printed and "Best: AP" in printed and "Next:" in printed
    assert json.loads(next(run_dir.glob("eval/*/metrics.json")).read_text())["AP50"] >= 0.8


def test_recipe_coco_takes_steps_on_two_nodes_and_is_evaluated(tmp_path):
    settings = shlex.join(["train.steps=2", "train.batch_size=4", "model.size=96", f"data.shards_dir={tmp_path}"])
    make_train(
        "NODES=2",
        "GPUS=0",
        "RECIPE=coco",
        f"DATA={real_data('data/coco')}",
        f"RUN={tmp_path / 'run'}",
        f"ARGS={settings}",
    )
    assert len(json.loads((tmp_path / "run/eval/step-2/metrics.json").read_text())["per_class"]) == 80


def test_a_batch_smaller_than_the_ranks_gives_one_message(shards, tmp_path):
    printed = run([*LAUNCH, "--nodes=3", *micro_settings(shards, "run", "train.batch_size=2")], status=1).stderr
    assert printed.startswith("error: train.batch_size=2 is smaller than the 3 ranks") and printed.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_mistake_found_by_the_ranks_gives_one_message(shards):
    settings = micro_settings(shards, "run", "optimizer.name=sgd", "optimizer.lr=1e30", "train.steps=40")
    printed = run([*LAUNCH, "--nodes=2", *settings], status=1).stderr
    assert printed.startswith("error: Training diverged") and printed.count("\n") == 1


def test_ctrl_c_saves_and_leaves_no_process(shards, tmp_path):
    with endless_job(shards, tmp_path / "run") as (launcher, family):
        assert sum("torch.distributed.run" in process.cmdline() for process in family) == 2
        sockets = [found for process in family for found in process.net_connections("tcp")]
        assert sockets and all(ipaddress.ip_address(found.laddr.ip).is_loopback for found in sockets)
        os.killpg(launcher.pid, signal.SIGINT)
        printed = launcher.communicate(timeout=90)[0]
    step = printed.partition("Stopped at step ")[2].partition(".")[0]
    assert launcher.returncode == 130 and "Traceback" not in printed
    assert (tmp_path / f"run/checkpoints/step-{step}/checkpoint.json").exists()


@pytest.mark.parametrize("victim", ["launcher", "agent", "worker"])
def test_when_one_process_dies_the_others_stop(victim, shards, tmp_path):
    with endless_job(shards, tmp_path / "run") as (launcher, _):
        agent = launcher.children()[1]
        {"launcher": launcher, "agent": agent, "worker": agent.children()[0]}[victim].kill()
        printed = launcher.communicate(timeout=90)[0]
    assert launcher.returncode != 0 and "Traceback" not in printed
    assert victim == "launcher" or "was killed by SIGKILL" in printed


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpu_nodes_train_over_nccl(shards):
    assert "ranks on cuda" in run([*LAUNCH, "--nodes=2", *micro_settings(shards, "run", "train.device=cuda")]).stdout

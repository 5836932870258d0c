"""`make train` and its launcher, with real torchrun agents."""

import ipaddress
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch

from pipeline.errors import UserError
from pipeline.launch.hosts import MachineShares, share_machine
from pipeline.runtime.contract import NodeCount
from support import (
    LAUNCH,
    MAKE,
    ROOT,
    YOLOV3,
    is_alive,
    logged_steps,
    micro_settings,
    real_data,
    result_of,
    run,
    wait_for,
)

CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}


def make_train(*variables):
    return run([*MAKE, "train", *variables])


@contextmanager
def endless_job(shards, run_dir, *more, nodes="2"):
    """Gives the launcher and all its processes once it trains, and checks afterwards that none is left."""
    settings = micro_settings(shards, run_dir, "train.steps=1000000", "data.workers=1", *more)
    with psutil.Popen([*LAUNCH, f"--nodes={nodes}", *settings], **CAPTURED) as launcher:
        family = [launcher]
        try:
            wait_for(lambda: len(logged_steps(run_dir)) >= 3)
            family += launcher.children(recursive=True)
            yield launcher, family
            wait_for(lambda: not any(map(is_alive, family)), seconds=60)
        finally:
            for process in filter(
                is_alive, [*family, *(launcher.children(recursive=True) if is_alive(launcher) else [])]
            ):
                process.kill()


def processes_of(launcher, number):
    node = launcher.children()[number]
    (agent,) = node.children()
    return {"launcher": launcher, "node": node, "agent": agent, "worker": agent.children()[0]}


def by_hand(*settings_by_node, folders=(".", "."), program=(*YOLOV3, "node")):
    """Start the nodes as another scheduler would, and give what each node printed. All must refuse."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        node = [*program, "--nodes=2", f"--endpoint=127.0.0.1:{probe.getsockname()[1]}"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                subprocess.Popen([*node, f"--node-rank={rank}", "quick", *settings], cwd=folders[rank], **CAPTURED)
            )
            for rank, settings in enumerate(settings_by_node)
        ]
        printed = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [1, 1], printed
    return [text.rpartition("error: ")[2] for text in printed]


def test_cores_and_gpus_are_shared_without_overlap():
    def evaluator(gpus, threads):
        return {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": threads}

    assert share_machine(2, None, [], 7) == MachineShares([[], []], 3)
    assert share_machine(2, None, [], 17) == MachineShares([[], []], 7, evaluator("", "2"))
    assert share_machine(2, None, list("01234"), 32) == MachineShares([["0", "1"], ["2", "3"]], 7, evaluator("4", "1"))
    assert share_machine(2, None, ["GPU-a"], 4) == MachineShares([["GPU-a"]], 4)
    assert share_machine(3, 0, ["0"], 2) == MachineShares([[], [], []], 1)
    with pytest.raises(UserError, match="need 4 GPUs, and 3"):
        share_machine(2, 2, list("012"), 8)


@pytest.mark.parametrize("text", ["0", "two", "3:2", "1:2:3", "-1", ":2"])
def test_a_bad_count_of_nodes_is_named(text):
    with pytest.raises(UserError, match="nodes cannot be"):
        NodeCount.parse(text)


def test_the_demo_learns_on_two_nodes(tmp_path):
    run_dir = tmp_path / "it's a $run"
    printed = make_train(
        "NODES=2", "GPUS=0", f"RUN={run_dir}", f"ARGS=data.shards_dir={tmp_path} 'tracking.name=a b'"
    ).stdout
    assert "2 ranks" in printed and "Best: AP" in printed and "Next:" in printed
    assert result_of(run_dir, logged_steps(run_dir)[-1])["AP50"] >= 0.8
    for rank, text in enumerate(["INFO step 20/", "DEBUG Joined a job of 2 ranks"]):
        logs = "".join(log.read_text() for log in run_dir.glob("logs/node-*.log"))
        assert re.search(rf"(?m)^\d{{4}}-\d\d-\d\d [\d:,]+ rank {rank} {text}", logs)


@pytest.mark.slow
def test_recipe_coco_takes_steps_on_two_nodes_and_is_evaluated(tmp_path):
    sizes = ["model.size=96", "augment.multi_scale=[64,128]"]
    settings = shlex.join(["train.steps=2", "train.batch_size=4", *sizes, f"data.shards_dir={tmp_path}"])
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
    done = run([*LAUNCH, "--nodes=2", *settings], status=1)
    assert done.stderr.startswith("error: Training diverged") and done.stderr.count("\n") == 1
    assert done.stdout.count("2 ranks") == 1  # It was not tried again.


@pytest.mark.parametrize(
    ("target", "stop"), [("launcher", signal.SIGINT), ("worker", signal.SIGUSR1), ("launcher", signal.SIGKILL)]
)
def test_a_stop_saves_and_leaves_no_process(target, stop, shards, tmp_path):
    with endless_job(shards, tmp_path / "run", "tracking.mode=offline") as (launcher, family):
        assert sum("pipeline.launch.agent" in process.cmdline() for process in family) == 2
        sockets = [found for process in family for found in process.net_connections("tcp")]
        assert sockets and all(ipaddress.ip_address(found.laddr.ip).is_loopback for found in sockets)
        os.killpg(processes_of(launcher, 1)[target].pid, stop)
        printed = launcher.communicate(timeout=90)[0]
    step = printed.partition("Stopped at step ")[2].partition(".")[0]
    assert launcher.returncode == (-9 if stop == signal.SIGKILL else 130) and "Traceback" not in printed
    assert (tmp_path / f"run/checkpoints/step-{step}/checkpoint.json").exists()


@pytest.mark.parametrize("victim", ["node", "worker"])
def test_with_no_restart_left_a_death_stops_the_others_and_is_named(victim, shards, tmp_path):
    with endless_job(shards, tmp_path / "run", "run.restarts=0") as (launcher, _):
        processes_of(launcher, 1)[victim].kill()
        printed = launcher.communicate(timeout=90)[0]
    assert launcher.returncode == 1 and "Traceback" not in printed
    assert "node 1 was killed by sigkill" in printed.lower()


def test_a_stuck_rank_ends_in_a_message(shards, tmp_path):
    with endless_job(shards, tmp_path / "run", "run.restarts=0", "run.timeout_seconds=15") as (launcher, _):
        loader = processes_of(launcher, 1)["worker"].children()[0]
        loader.suspend()
        wait_for(lambda: any("No step" in log.read_text() for log in tmp_path.glob("run/logs/*")))
        loader.kill()
        printed = launcher.communicate(timeout=90)[0]
    assert launcher.returncode == 1 and "No step has finished in the 15 s" in printed and "Traceback" not in printed
    assert (tmp_path / f"run/checkpoints/step-{re.search(r'since step (.*?):', printed)[1]}").exists()


@pytest.mark.slow
def test_a_node_leaves_and_joins_again(shards, tmp_path):
    def wait_for_line(text):
        assert any(text in line for line in launcher.stdout)

    with endless_job(shards, tmp_path / "run", "checkpoint.every_steps=20", nodes="1:2") as (launcher, _):
        wait_for_line("2 ranks")
        processes_of(launcher, 0)["agent"].kill()
        wait_for_line("node 0 has left")
        wait_for_line("1 rank ")
        wait_for_line("2 ranks")
        wait_for_line("images/s")
        launcher.terminate()
        launcher.communicate(timeout=90)
    steps = logged_steps(tmp_path / "run")
    assert launcher.returncode == 130 and steps == list(range(10, steps[-1] + 1, 10))


def test_a_node_with_other_settings_is_named(shards):
    for message in by_hand(
        micro_settings(shards, "run"),
        micro_settings(shards, "run", "run.seed=7"),
        program=[sys.executable, ROOT / "launch/node.py"],
    ):
        assert "(rank 1) differs from" in message and "run.seed: " in message


def test_a_node_that_cannot_see_the_run_folder_is_named(shards, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for message in by_hand(*[micro_settings(shards, "run")] * 2, folders=(".", "elsewhere")):
        assert "(rank 1) differs from" in message and "the run folder run: not shared" in message


def test_a_node_with_other_code_is_named(shards, tmp_path):
    edited = shutil.copytree(ROOT / "pipeline", tmp_path / "edited/pipeline")
    (edited / "errors.py").write_text((edited / "errors.py").read_text() + "\n")
    for message in by_hand(*[micro_settings(shards, tmp_path / "run")] * 2, folders=(".", "edited")):
        assert "(rank 1) differs from" in message and "code version" in message


@pytest.mark.slow
def test_a_short_fault_drill():
    printed = run([*MAKE, "drill", "ARGS=--kills=5 --ranks=2 --outage=5"]).stdout
    assert "5 kills on 2 ranks: the same weights" in printed


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpu_nodes_train_over_nccl(shards):
    assert "ranks on cuda" in run([*LAUNCH, "--nodes=2", *micro_settings(shards, "run", "train.device=cuda")]).stdout

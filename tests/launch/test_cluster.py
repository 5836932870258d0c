"""Real sshd and real SLURM, each in network namespaces of its own."""

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from support import MAKE, ROOT, is_alive, logged_steps, micro_settings, needs, real_data, result_of, run, wait_for


@pytest.fixture
def two_hosts(namespaces, tmp_path):
    """Two namespaces on one wire, each with an sshd. Gives their names, and a command prefix that runs in the first."""
    names, second = namespaces.names, namespaces.addresses[1]
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := tmp_path / "key"])
    (tmp_path / "known").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (tmp_path / "ssh").write_text(
        f"Host b\nHostName {second}\nHost *\nIdentityFile {key}\nUserKnownHostsFile {tmp_path / 'known'}\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    with ExitStack() as undo:
        for name in names:
            options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=yes", f"PidFile={tmp_path / name}"]
            sshd = [shutil.which("sshd"), "-D", "-f", os.devnull, "-h", key, *(f"-o{option}" for option in options)]
            undo.callback(undo.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *sshd])).terminate)
            wait_for((tmp_path / name).exists)
        yield (
            names,
            [*namespaces.prefix(0), f"SSH_ARGS=-F {tmp_path / 'ssh'}"],
        )


@needs("sshd", "ssh", "ip")
def test_hosts_train_over_ssh_outlive_the_rendezvous_host_and_stop_with_the_launcher(
    two_hosts, namespaces, shards, tmp_path
):
    def inside(namespace, word):
        found = map(psutil.Process, map(int, run(["ip", "netns", "pids", namespace]).stdout.split()))
        return [process for process in found if is_alive(process) and word in process.cmdline()]

    (names, in_first), run_dir, name = two_hosts, tmp_path / "it's a $run", 'tracking.name=a "b"; $(c)'
    settings = shlex.join(
        [
            *micro_settings(shards, run_dir, "train.steps=1000000", "checkpoint.every_steps=20", "eval.every_steps=40"),
            name,
        ]
    )
    command = [
        *in_first,
        "WANDB_API_KEY=hunter2",
        "NCCL_DEBUG=WARN",
        "FI_PROVIDER=efa",
        *MAKE,
        "train",
        f"HOSTS={namespaces.addresses[0]},b",
    ]
    with subprocess.Popen([*command, "RECIPE=quick", f"ARGS={settings}"], stdout=subprocess.PIPE, text=True) as make:
        try:
            wait_for(lambda: len(logged_steps(run_dir)) >= 4)
            (worker,) = inside(names[1], "pipeline.launch.agent")[0].children()
            assert name in worker.cmdline()
            assert {
                "WANDB_API_KEY": "hunter2",
                "NCCL_DEBUG": "WARN",
                "FI_PROVIDER": "efa",
            }.items() <= worker.environ().items()
            assert not any(
                "hunter2" in " ".join(found.info["cmdline"] or []) for found in psutil.process_iter(["cmdline"])
            )
            inside(names[0], "pipeline.launch.agent")[0].kill()
            assert any("Resuming from step" in line for line in make.stdout)
            assert any("images/s" in line for line in make.stdout)
            wait_for((run_dir / "eval/step-40/metrics.json").exists)
        finally:
            psutil.Process(make.pid).children()[0].send_signal(signal.SIGINT)
        assert "Stopped at step" in make.communicate(timeout=100)[0]
    wait_for(lambda: not any(inside(namespace, "pipeline") for namespace in names), seconds=20)
    steps = logged_steps(run_dir)
    assert steps == list(range(10, steps[-1] + 1, 10))


@needs("sbatch", "slurmd", "munged", "ip")
@pytest.mark.slow
def test_a_slurm_job_is_signalled_requeues_resumes_and_is_evaluated(shards, tmp_path):
    run_dir = tmp_path / "it's 100%j"
    settings = shlex.join(micro_settings(shards, run_dir, "train.steps=300", "eval.every_steps=100"))
    submit = [*MAKE, "submit", "NODES=2", "RECIPE=quick", f"ARGS={settings}", "SBATCH_ARGS=--partition=test --time=30"]
    script = ROOT / "tests/launch/signal_slurm_job.sh"
    run([real_data("tools/with-slurm"), "bash", script, run_dir, *submit])
    log, eval_log = (next(run_dir.glob(f"logs/slurm-{job}-*.log")).read_text() for job in ("train", "eval"))
    step = log.partition("Stopped at step ")[2].partition(".")[0]
    assert log.count("2 ranks") == 2 and "Requeuing job" in log and f"Resuming from step {step}." in log
    assert logged_steps(run_dir) == list(range(10, 301, 10))
    assert (run_dir / "eval/step-100/metrics.json").stat().st_mtime < (run_dir / "metrics.jsonl").stat().st_mtime
    assert result_of(run_dir, 300)["AP"] > 0 and "Best: AP" in eval_log

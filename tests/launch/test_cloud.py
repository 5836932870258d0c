"""Nodes that share nothing but a bucket, and the Kubernetes manifests."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import yaml

import pipeline
from pipeline.filesystem.buckets import place
from pipeline.store.model_card import read_header
from pipeline.tracking.metrics_log import read_rows
from support import MICRO_CFG, ROOT, YOLOV3, micro_overrides, micro_settings, needs, run, torchrun, wait_for

MANIFESTS = ROOT / "launch/kubernetes"
RECIPE = f"""
model: {{name: {MICRO_CFG}, size: 64}}
train: {{steps: 40, device: cpu}}
augment: {{custom: "noting:note"}}
checkpoint: {{every_steps: 2}}
tracking: {{mode: disabled, every_steps: 1}}
"""
NOTING = """
import hashlib, os

def note(image, boxes, classes, rng):
    with open(os.environ["SEEN"], "a") as seen:
        print(hashlib.sha256(image.tobytes()).hexdigest(), file=seen)
    return image, boxes, classes
"""


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    """A folder with the recipe, a local run on two ranks, and a list of the images that it trained on."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "noting.py").write_text(NOTING)
    command = torchrun(2, "-m", "pipeline", "train", "recipe.yaml", f"data.source={shards}", "run.dir=run")
    run(command, cwd=folder, env=os.environ | {"SEEN": "seen"})
    return folder


@pytest.fixture
def start_machine(unbroken, tmp_path):
    """Gives a way to start a command with an empty disk of its own, and one to kill it and wipe that."""

    def start(command, variables):
        disk = tempfile.mkdtemp(dir=tmp_path)
        own = {"HOME": disk, "XDG_CACHE_HOME": disk, "TMPDIR": disk, "PYTHONPATH": unbroken, "SEEN": tmp_path / "seen"}
        with Path(f"{disk}.log").open("w") as log:
            machine = psutil.Popen(command, cwd=disk, env=os.environ | own | variables, stdout=log, stderr=log)
        machine.disk, machine.log = disk, Path(f"{disk}.log")
        undo.callback(lose, machine)
        return machine

    def lose(*machines):
        for process in [each for one in machines if one.poll() is None for each in (one, *one.children(True))]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for machine in machines:
            machine.wait()
            shutil.rmtree(machine.disk, ignore_errors=True)

    with ExitStack() as undo:
        yield start, lose


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_all_finish(machines):
    assert [machine.wait(200) for machine in machines] == [0] * len(machines), [m.log.read_text() for m in machines]


def steps_of(run_dir):
    return [row["step"] for row in read_rows(place(run_dir) / "metrics.jsonl")]


def test_three_new_machines_finish_what_two_lost_ones_began(s3, shards, scenes, unbroken, start_machine, cli, tmp_path):
    def start_nodes(count):
        kubeflow = {"PET_NNODES": str(count), "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
        command = [*YOLOV3, "node", unbroken / "recipe.yaml", f"data.source={s3.bucket}/shards", f"run.dir={run_dir}"]
        return [start(command, kubeflow | {"PET_NODE_RANK": str(rank)}) for rank in range(count)]

    (start, lose), run_dir = start_machine, f"{s3.bucket}/run"
    cli("shard", scenes, f"{s3.bucket}/shards")
    first = start_nodes(2)
    wait_for(lambda: any("step-32/rank-1" in path for path in s3.uploads))
    lose(*first)
    assert_all_finish(second := start_nodes(3))
    assert re.search(r"3 ranks(.*\n)+Resuming from step 3[02]", "".join(node.log.read_text() for node in second))
    assert steps_of(run_dir) == list(range(1, 41))
    assert {*(tmp_path / "seen").read_text().split()} == {*(unbroken / "seen").read_text().split()}
    assert len((place(run_dir) / "checkpoints").files()) == 3 + 1


def container_command(pod, variables):
    """As the kubelet expands it, in the environment that the pod would have installed."""
    (container,) = pod["spec"]["containers"]
    words = (re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in container["command"])
    return [word.replace("/env", sys.prefix, word.startswith("/env/")) for word in words]


@needs("ip")
@pytest.mark.slow
def test_the_manifests_train_on_two_hosts_through_an_eviction_and_a_loss_of_both(
    namespaces, s3, scenes, unbroken, start_machine, cli
):
    settings, service, job = yaml.safe_load_all((MANIFESTS / "train.yaml").read_text())
    (start, lose), pod, run_dir = start_machine, job["spec"]["template"], f"{s3.bucket}/run"
    variables = settings["data"] | {"RECIPE": str(unbroken / "recipe.yaml"), "DATA": f"{s3.bucket}/s", "RUN": run_dir}
    assert pod["spec"]["subdomain"] == service["metadata"]["name"] and variables.keys() == settings["data"].keys()
    namespaces.name_first(f"{job['metadata']['name']}-0.{pod['spec']['subdomain']}")
    namespaces.let_in(s3.server)
    cli("shard", scenes, variables["DATA"])

    def start_pod(index):
        command = container_command(pod, own := variables | {"JOB_COMPLETION_INDEX": str(index)})
        return start([*namespaces.prefix(index), *command], own)

    def reaches(step):
        return lambda: any(f"step-{step}/checkpoint.json" in path for path in s3.uploads)

    pods = [start_pod(index) for index in range(job["spec"]["parallelism"])]
    wait_for(reaches(4))
    pods[1].send_signal(signal.SIGTERM)
    assert pods[1].wait(pod["spec"]["terminationGracePeriodSeconds"]) == 130
    stopped_at = steps_of(run_dir)[-1]
    assert reaches(stopped_at)()
    lose(pods[1])
    pods[1] = start_pod(1)
    wait_for(reaches(30))
    assert f"Resuming from step {stopped_at}." in "".join(each.log.read_text() for each in pods)
    lose(*pods)
    assert_all_finish([start_pod(0), start_pod(1)])
    assert len({read_header(place(at) / "models/last.safetensors").sha256 for at in (run_dir, unbroken / "run")}) == 1

    cron = yaml.safe_load((MANIFESTS / "evaluate.yaml").read_text())
    assert "Best: AP" in cli(*container_command(cron["spec"]["jobTemplate"]["spec"]["template"], variables)[1:])


@needs("kube-apiserver", "etcd", "kubectl", "openssl")
def test_a_real_api_server_takes_the_manifests(tmp_path):
    client, peer, port = (f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port())
    run(["openssl", "genrsa", "-out", "key.pem", "2048"])
    (tmp_path / "tokens").write_text("testing,tester,1,system:masters\n")
    etcd = ["etcd", f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"]
    api_server = [
        *("kube-apiserver", f"--etcd-servers={client}", f"--secure-port={port}", "--cert-dir=certificates"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
        *("--service-account-issuer=testing", "--token-auth-file=tokens", "--service-cluster-ip-range=10.0.0.0/24"),
    ]
    kubectl = ["kubectl", f"--server=https://127.0.0.1:{port}", "--token=testing", "--insecure-skip-tls-verify"]
    kubectl += ["--kubeconfig=/dev/null", "--cache-dir=cache"]
    with ExitStack() as servers:
        for command in (etcd, api_server):
            servers.callback(servers.enter_context(subprocess.Popen(command)).kill)
        wait_for(lambda: not subprocess.run([*kubectl, "get", "namespace", "default"], capture_output=True).returncode)
        apply = [*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename"]
        made = json.loads(run([*apply, MANIFESTS]).stdout)["items"]
        (tmp_path / "typo.yaml").write_text((MANIFESTS / "train.yaml").read_text().replace("subdomain", "subdomian"))
        assert "subdomian" in run([*apply, "typo.yaml"], status=1).stderr
    made = {each["kind"]: each["spec"] for each in made if "spec" in each}
    assert made["Service"]["selector"].items() <= made["Job"]["template"]["metadata"]["labels"].items()
    assert made["Job"]["podReplacementPolicy"] == "Failed" and "CronJob" in made


@pytest.mark.slow
def test_the_launcher_and_the_doctor_take_a_bucket(s3, shards):
    assert (
        "shared, in a bucket"
        in run([*YOLOV3, "doctor", "--nodes=2", "quick", *micro_settings(shards, s3.bucket)]).stdout
    )
    assert not place(s3.bucket).files()
    trained = pipeline.train("quick", micro_overrides(shards, f"{s3.bucket}/run"))
    assert trained.finished and trained.best_model.exists()
    assert b"Trained" in next(log for log in (trained.path / "logs").files() if log.name == "node-0.log").read_bytes()

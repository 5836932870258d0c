"""The ways in which sites ask SLURM for GPUs, on a real SLURM whose GPUs are empty files."""

import json
import os
import shlex
from collections import Counter, defaultdict

import pytest

from pipeline.launch.sbatch_options import SbatchOptions
from support import ROOT, YOLOV3, micro_settings, needs, real_data, run

# The options of `yolov3 submit`, each node's ranks and cores, and the device of the evaluator inside the training job.
FORMS = [
    (["--sbatch-args=--gpus=4"], {"n1": (3, 24), "n2": (1, 8)}, "cpu"),
    (["--nodes=2", "--sbatch-args=--ntasks-per-node=2 --gpus-per-task=1 -c 3"], {"n1": (2, 6), "n2": (2, 6)}, "cpu"),
    (["--gpus=2", "--sbatch-args=--gres=gpu:a100:2"], {"n1": (2, 16)}, "cpu"),
    (["--gpus=2"], {"n1": (2, 24)}, "cuda:2"),  # a whole node
]


@pytest.fixture
def with_gpu_slurm(tmp_path):
    """Two nodes, each with three GPUs."""
    script = real_data("tools/with-slurm").read_text()
    script = script.replace("CPUs=1", "CPUs=24 RealMemory=100000 Gres=gpu:a100:3")
    settings = "GresTypes=gpu\nSelectType=select/cons_tres\nSelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=100\n"
    script = script.replace(
        "ClusterName=test\n", f"ClusterName=test\n{settings}SchedulerParameters=batch_sched_delay=0\n"
    )
    gpus = 'touch "$dir"/gpu{0..2}\necho "Name=gpu Type=a100 File=$dir/gpu[0-2]" >"$dir/gres.conf"\n'
    (path := tmp_path / "with-gpu-slurm").write_text(script.replace("daemons=()\n", f"{gpus}daemons=()\n"))
    path.chmod(0o755)
    return path


@needs("sbatch", "slurmd", "munged", "ip")
def test_each_form_of_request_starts_a_rank_for_each_gpu_and_evaluators_with_one(with_gpu_slurm, shards, tmp_path):
    commands = []
    for number, (options, *_) in enumerate(FORMS):
        (started := tmp_path / f"started-{number}").mkdir()
        settings = micro_settings(shards, f"run-{number}", "train.device=auto")
        commands.append(shlex.join(["env", f"STARTED={started}", *YOLOV3, "submit", *options, "quick", *settings]))
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/launch/stand_in_ranks")}
    run([with_gpu_slurm, "bash", ROOT / "tests/launch/submit_in_turn.sh", *commands], env=environment)

    for number, (_, nodes, device) in enumerate(FORMS):
        started = defaultdict(list)
        for path in (tmp_path / f"started-{number}").iterdir():
            started[path.stem].append(json.loads(path.read_text()))
        ranks = Counter((rank["SLURMD_NODENAME"], int(rank["SLURM_CPUS_ON_NODE"])) for rank in started["rank"])
        assert {node: (count, cores) for (node, cores), count in ranks.items()} == nodes
        for rank in started["rank"]:
            assert (
                int(rank["LOCAL_RANK"]) < int(rank["SLURM_GPUS_ON_NODE"]) and int(rank["WORLD_SIZE"]) == ranks.total()
            )
        assert f"--device={device}" in started["inside"][0]["command"]
        for evaluator in (*started["watch"], *started["eval"]):
            assert [evaluator[f"SLURM_{name}_NODE"] for name in ("GPUS_ON", "CPUS_ON", "MEM_PER")] == [
                "1",
                "8",
                "32768",
            ]
        assert len(started["watch"]) == len(started["eval"]) == 1


@pytest.mark.parametrize(
    ("text", "gpu_kind"),
    [
        ("--gres=gpu:8", "gpu"),
        ("--gres gpu:a100:8,scratch:100", "gpu:a100"),
        ("--gres=gpu", "gpu"),
        ("--gres=gpu:v100-32:2", "gpu:v100-32"),
        ("-G16", "gpu"),
        ("--gpus-per-node=h100:4", "gpu:h100"),
        ("--tres-per-task=cpu=4,gres/gpu=1", "gpu"),
        ("--gres=scratch:100 --exclusive -N 4 --mem 0", None),
    ],
)
def test_an_evaluator_gets_the_kind_of_gpu_and_none_of_the_training_jobs_resources(text, gpu_kind):
    options = SbatchOptions.parse(f"-p gpu {text} --comment='a b' -A lab")
    assert options.gpu_kind == gpu_kind and options.common == ["-p", "gpu", "--comment=a b", "-A", "lab"]

"""`yolov3 doctor`."""

import os
import re

import pytest

from pipeline.errors import UserError
from pipeline.training import checkup
from servers import serving
from support import YOLOV3, micro_settings, new_trainer, run
from wandb_server import WandbServer


def test_two_nodes_pass_each_check_and_leave_nothing(tmp_path, tmp_path_factory):
    with serving(server := WandbServer()):
        online = server.environment(tmp_path_factory.mktemp("home"))
        printed = run([*YOLOV3, "doctor", "--nodes=2", "--gpus=0"], env=online).stdout
    assert re.findall(r"(?m)^ok +(\S+)", printed) == ["devices", "all-reduce", "run", "loader", "step", "W&B"]
    assert "Gbit/s between 2 ranks" in printed and "the entity team" in printed
    assert not list(tmp_path.iterdir())


def test_a_slow_loader_and_a_refused_login_fail_with_their_remedies(shards, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef augment(*sample):\n    time.sleep(0.05)\n    return sample[:3]\n"
    )
    settings = micro_settings(shards, "run", "augment.custom=slow:augment", "tracking.mode=auto")
    with serving(server := WandbServer()):
        server.refusal = 401
        environment = server.environment(tmp_path) | {"PYTHONPATH": os.fspath(tmp_path)}
        done = run([*YOLOV3, "doctor", "quick", *settings], status=1, env=environment)
    assert "These checks failed: step, W&B." in done.stderr
    assert "data.workers" in done.stdout and "wandb login --relogin" in done.stdout


def test_a_file_system_without_locks_is_named(shards, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(38, "Function not implemented")

    trainer = new_trainer(micro_settings(shards, "run"))
    monkeypatch.setattr(checkup, "locked", no_locks)
    with pytest.raises(UserError, match="Mount Lustre with flock"):
        checkup.Checkup(trainer.plan, trainer.world).run_folder()

import json
import os
import socket
import sys

import pytest

from support import YOLOV3, logged_steps, micro_settings, run


@pytest.fixture
def logged_out(tmp_path):
    """No account, and a server address on loopback where nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
        yield environment | {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}


def test_without_a_login_the_run_is_recorded_offline(shards, logged_out, tmp_path):
    tracking = ["tracking.mode=auto", "tracking.project=cells", "tracking.name=007", "tracking.tags=[a,b]"]
    command = [*YOLOV3, "train", "quick", *micro_settings(shards, "run", *tracking, "tracking.every_steps=4")]
    run(command, env=logged_out | {"MY_TOKEN": "hunter2hunter2"})
    (folder,) = (tmp_path / "run/wandb").glob("offline-run-*")
    printed = run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder], env=logged_out).stdout
    records = [json.loads(line) for line in printed.splitlines()]
    described = next(record["run"] for record in records if "run" in record)
    assert (described["project"], described["display_name"], described["tags"]) == ("cells", "007", ["a", "b"])
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    history = [record["history"]["item"] for record in records if "history" in record]
    assert [{key: recorded[key] for key in rows[0]} for recorded in history] == rows and len(rows) == 3
    assert "hunter2" not in printed


def test_with_a_login_and_a_dead_server_training_still_ends_with_every_row(shards, logged_out, tmp_path):
    command = [
        *YOLOV3,
        "train",
        "quick",
        *micro_settings(shards, "run", "tracking.mode=auto", "tracking.every_steps=4"),
    ]
    assert "Recording offline" in run(command, env=logged_out | {"WANDB_API_KEY": "a" * 40}).stdout
    assert logged_steps(tmp_path / "run") == [4, 8, 12]
    assert list((tmp_path / "run/wandb").glob("offline-run-*"))

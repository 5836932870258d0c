import http.server
import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from object_stores import gcs_environment, gcs_server, s3_environment
from pipeline import Detector, UserError
from pipeline.data.cache import ChunkCache
from pipeline.filesystem import buckets, leases
from pipeline.filesystem.buckets import place
from pipeline.filesystem.locks import is_locked, locked
from pipeline.store.model_card import read_header
from pipeline.tracking.metrics_log import read_rows
from servers import serving
from support import YOLOV3, micro_settings, run, wait_for


@pytest.fixture(params=["s3", "gs"])
def either_bucket(request, use_storage):
    if request.param == "s3":
        yield request.getfixturevalue("s3").bucket
    else:
        with gcs_server("b") as endpoint:
            use_storage(gcs_environment(endpoint))
            yield "gs://b"


def names_in(folder):
    return {str(file).removeprefix(f"{folder}/") for file in place(folder).files()}


def weights_of(run_dir):
    return read_header(place(run_dir) / "models/last.safetensors").sha256


def test_every_command_takes_a_run_in_a_bucket(either_bucket, scenes, shards, cli, tmp_path):
    run_dir, data = f"{either_bucket}/it's a run", f"data.source={either_bucket}/shards"
    settings = [*micro_settings(shards, f"{run_dir}/")[2:], "checkpoint.every_steps=4", "eval.every_steps=6"]
    cli("shard", scenes, f"{either_bucket}/shards")
    run([*YOLOV3, "train", "quick", data, *settings, "data.workers=2", "tracking.mode=offline"])
    cli("train", "quick", *micro_settings(shards, "local"))
    assert weights_of(run_dir) == weights_of("local")

    assert f"{run_dir}/report.html" in cli("eval", run_dir, "--watch")
    names = names_in(run_dir)
    assert {"report.html", "batch.jpg", "models/best.safetensors", "eval/step-6/metrics.json"} <= names
    assert {name.split("/")[1] for name in names if name.startswith("checkpoints")} == {"step-8", "step-12"}
    assert sum(name.endswith(".wandb") for name in names) == 2 and not [name for name in names if ".lock" in name]
    assert b"Trained" in next((place(run_dir) / "logs").glob("*-rank-0.log")).read_bytes()
    (status,) = json.loads(cli("status", "--json", run_dir))
    assert status["state"] == "finished" and status["best"]["AP"] == pipeline.evaluate(run_dir)["AP"]
    assert "finished its 12 steps" in cli("train", f"{run_dir}/config.yaml", "eval.conf=0.01")
    cli("eval", run_dir)
    assert "eval/conf=0.001/step-6/metrics.json" in names_in(run_dir) and "2 results" in cli(
        "sync", run_dir, "--dry-run"
    )

    best = pipeline.Run(run_dir).best_model
    assert len(Detector.load(best, conf=0.001)(scenes / "val/000001.jpg")) and pipeline.Run(run_dir).history
    cli("export", best, f"{either_bucket}/darknet", "--format=darknet")
    assert "best.weights" in names_in(f"{either_bucket}/darknet")
    on = [word for word in micro_settings(shards, "on", "train.steps=1") if not word.startswith("model.")]
    assert "with its head" in cli("train", "quick", *on, f"model.weights={best}")
    assert not list(tmp_path.glob("*:"))


def test_a_paused_trainer_loses_its_run_and_harms_nothing(s3, shards, cli, refused):
    run_dir = f"{s3.bucket}/run"
    settings = ["train", "quick", *micro_settings(shards, run_dir, "train.steps=60", "eval.every_steps=20")]
    settings += ["tracking.every_steps=1"]

    def versions():
        return {str(file): file.version() for file in place(run_dir).files() if "/logs/" not in str(file)}

    s3.delay = 0.05  # so that it is still at work when the second has been refused
    command = [*YOLOV3, *settings, "checkpoint.every_steps=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as first:
        try:
            wait_for(lambda: any("step-2/checkpoint.json" in path for path in s3.uploads))
            assert "Another trainer is running" in refused(*settings) and "training" in cli("status", run_dir)
            first.send_signal(signal.SIGSTOP)
            s3.delay = 0
            assert "Resuming from step" in cli(*settings)
            before = versions()
        finally:
            first.send_signal(signal.SIGCONT)
        assert "taken this run over" in first.communicate(timeout=100)[0] and first.returncode == 1
    # No request can depend on another object, so a write that had passed its check may still make a new file.
    late = (after := versions()).keys() - before.keys()
    assert before.items() <= after.items() and len(late) <= 1 and all("/checkpoints/" in name for name in late)
    assert [row["step"] for row in read_rows(place(run_dir) / "metrics.jsonl")] == list(range(1, 61))

    with ThreadPoolExecutor() as threads:
        printed = "".join(done.stdout for done in threads.map(run, [[*YOLOV3, "eval", run_dir]] * 2))
    assert [printed.count(f"step-{step}.safetensors on 21 images") for step in (20, 40, 60)] == [1, 1, 1]


def test_of_many_takers_one_gets_a_lease_and_keeps_it(either_bucket):
    path = place(f"{either_bucket}/.lock")

    def hold(_):
        with locked(path, wait=False) as held:
            time.sleep(3 * held)
            return held and is_locked(path)

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(hold, range(6))) == 1
    assert not path.exists()


def test_a_server_that_ignores_conditions_is_refused(s3, shards, refused, monkeypatch):
    answer = s3.server.app
    monkeypatch.setattr(
        s3.server, "app", lambda request, respond: answer(request | {"HTTP_IF_NONE_MATCH": ""}, respond)
    )
    assert "ignores conditional writes" in refused("train", "quick", *micro_settings(shards, f"{s3.bucket}/run"))


@pytest.mark.parametrize("before", [None, b"old"])
@pytest.mark.parametrize("late", [lambda file: file.write_bytes(b"stale"), lambda file: file.unlink()])
def test_a_pause_right_after_the_check_of_the_lease_overwrites_nothing(either_bucket, before, late, monkeypatch):
    lock, file, check = place(f"{either_bucket}/.lock"), place(f"{either_bucket}/file"), leases._Lease.check

    def check_and_be_overtaken(lease):
        check(lease)
        lock.replace_version(None, b'{"holder": "successor"}')
        file.replace_version(None, b"successor's")

    monkeypatch.setattr(leases._Lease, "check", check_and_be_overtaken)
    file.write_bytes(before) if before else None
    with locked(lock, wait=False), pytest.raises(UserError, match="taken this run over"):
        late(file)
        file.write_bytes(b"stale")
    assert file.read_bytes() == b"successor's" and b"successor" in lock.read_bytes()


@pytest.mark.parametrize(
    ("scheme", "status", "body"),
    [
        ("s3", 403, "<Error><Code>InvalidAccessKeyId</Code><Message>No such key id</Message></Error>"),
        ("s3", 400, "<Error><Code>ExpiredToken</Code><Message>It has expired</Message></Error>"),
        ("gs", 401, '{"error": {"code": 401, "message": "Invalid Credentials"}}'),
        ("gs", 403, '{"error": {"code": 403, "message": "No access"}}'),
    ],
)
def test_a_refused_credential_is_named_and_not_tried_again(scheme, status, body, shards, use_storage, refused):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0) * ("Expect" not in self.headers))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            requests.append(self.path)

    requests = []
    with serving(http.server.HTTPServer(("127.0.0.1", 0), Refusing)) as endpoint:
        use_storage(s3_environment(endpoint) | gcs_environment(endpoint))
        assert "was refused" in refused("train", "quick", *micro_settings(shards, f"{scheme}://b/run"))
        assert "was refused" in refused("train", "quick", f"data.train={scheme}://b/train")
    assert len(requests) == len(set(requests)) * (3 if "Expired" in body else 1)  # The client itself repeats that one.


def test_a_missing_bucket_and_other_urls_are_refused(either_bucket, shards, refused, tmp_path):
    scheme = either_bucket[:2]
    assert "no such bucket" in refused("train", "quick", *micro_settings(shards, f"{scheme}://absent/run"))
    assert "hunter2" not in refused("status", f"{scheme}://me:hunter2@b/run")
    for key in ("run.dir", "model.weights", "data.cache_dir", "data.val"):
        assert "URL" in refused("train", "quick", *micro_settings(shards, "run", f"{key}=ftp://127.0.0.1/a")).replace(
            "ftp:// is not", "URL"
        )
    for command in (["eval"], ["status"], ["sync"], ["train"], ["predict", "--no-draw"]):
        assert "not supported" in refused(*command, "ftp://127.0.0.1/a", *["a.jpg"] * (len(command) - 1))
    assert not list(tmp_path.iterdir()) and not buckets.write_guards


def test_the_cache_looks_at_all_its_files_only_once_to_fill_and_once_to_make_room(tmp_path, monkeypatch):
    counts, count = [], ChunkCache._count
    monkeypatch.setattr(ChunkCache, "_count", lambda cache: counts.append(1) or count(cache))
    for shard in ("a" * 64, "b" * 64):
        cache = ChunkCache(tmp_path, 1000, frozenset([shard]))
        for start in range(100):
            cache._store(tmp_path / f"{shard}-{start}.chunk", bytes(10))
    assert len(counts) == 2 and [path.name[0] for path in tmp_path.glob("*.chunk")] == ["b"] * 100

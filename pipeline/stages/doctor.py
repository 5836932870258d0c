"""`yolov3 doctor`: start the ranks that a job would have, and let them check their machines in place of training."""

import dataclasses
import io
import tempfile
import threading
import uuid
from contextlib import redirect_stdout
from pathlib import Path

from pipeline.config.schema import GENERATED_SCENES, with_values
from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Place, place
from pipeline.filesystem.folders import remove_folder
from pipeline.launch.clusters import find_cluster
from pipeline.launch.job import Job, Request
from pipeline.launch.supervisor import Supervisor
from pipeline.process.signals import stop_requests
from pipeline.runtime.contract import CONNECTED_FILE, INTERRUPTED

_CONNECT_SECONDS = 90


def doctor(request: Request, hosts: str) -> int:
    cluster, scratch = find_cluster(request, hosts), _scratch_near(place(request.config.run.dir or "runs", "run.dir"))
    with redirect_stdout(io.StringIO()):  # the report on the dataset
        job = Job.prepare(_in_folder(request, scratch), [host.gpus for host in cluster.hosts])
    is_late = threading.Event()
    with stop_requests() as stop_requested:

        def stop_unless_connected() -> None:
            if not (job.plan.run.path / CONNECTED_FILE).exists():
                is_late.set()
                stop_requested.set()

        (timer := threading.Timer(_CONNECT_SECONDS, stop_unless_connected)).start()
        try:
            ending = Supervisor(cluster, job.training_arguments, job.log_dir, 0, work="examine").run(stop_requested)
        finally:
            timer.cancel()
    if ending != "finished" and is_late.is_set():
        raise UserError(
            f"The ranks have not reached each other in {_CONNECT_SECONDS} s. Open the firewall between the nodes, or "
            f"name their network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. With NCCL_DEBUG=INFO, the logs in "
            f"{job.log_dir} show what NCCL tried."
        )
    remove_folder(scratch)
    return 0 if ending == "finished" else INTERRUPTED


def _scratch_near(run_dir: Place) -> Place:
    """On the storage that the run would be on. After a failure it stays, for its logs."""
    if isinstance(run_dir, BucketPath):
        return run_dir / f"doctor-{uuid.uuid4().hex[:8]}"
    folder = next(filter(Path.is_dir, (run_dir.absolute(), *run_dir.absolute().parents)))
    return Path(tempfile.mkdtemp(prefix="doctor-", dir=folder))


def _in_folder(request: Request, scratch: Place) -> Request:
    values: dict[str, object] = {"run.dir": str(scratch / "run"), "run.restarts": 0}
    if request.config.data.source == GENERATED_SCENES:
        values["data.shards_dir"] = str(scratch / "shards")
    overrides = [*request.overrides, *(f"{key}={value}" for key, value in values.items())]
    return dataclasses.replace(request, overrides=overrides, config=with_values(request.config, values))

"""From a node's orders to the command line and the environment of its torchrun agent."""

import os
import socket
import sys
from pathlib import Path

import psutil
from msgspec.structs import replace

from pipeline.config.load import load_config
from pipeline.errors import UserError
from pipeline.filesystem.urls import secrets_aside
from pipeline.launch.hosts import visible_gpus
from pipeline.runtime.contract import GRACE_SECONDS, Orders, import_path_variable

_LAST_CALL_SECONDS = 10  # how long a job that has its least nodes waits for more


def agent_command(orders: Orders, scratch: str) -> tuple[list[str], dict[str, str]]:
    """`scratch` gets torchrun's own logs and the ranks' reports."""
    config = load_config(orders.arguments[0], orders.arguments[1:])
    gpus = 0 if config.train.device == "cpu" else visible_gpus() if orders.gpus is None else orders.gpus
    address, interface = _route_to(orders.peer)
    settings = replace(orders.rank_settings, reports_dir=scratch, has_gpu=gpus > 0)
    if Path(orders.endpoint).is_absolute():
        # torch's TCP store listens on every interface. Through files, nothing does, and no two jobs clash.
        endpoint, meeting = f"{orders.endpoint}/agents", "store_type=file"
        settings = replace(settings, store_dir=orders.endpoint)
    else:
        endpoint, meeting = orders.endpoint, f"is_host={int(orders.hosts_endpoint)}"
    arguments, secrets = secrets_aside(orders.arguments)
    # After a fault, some nodes wait here while others still use their time to save.
    join_seconds = config.run.timeout_seconds + GRACE_SECONDS + 60
    variables = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(GRACE_SECONDS),
        **import_path_variable(),
        **os.environ,
        "PYTHONSAFEPATH": "1",  # as -P, for the workers too
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # A new store for each attempt holds no dead worker's entries.
        **settings.as_variables(),
        **secrets,
        **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}),
    }
    command = [
        *(sys.executable, "-m", "pipeline.launch.agent", f"--nnodes={orders.nodes.least}:{orders.nodes.most}"),
        *(f"--nproc-per-node={max(1, gpus)}", f"--max-restarts={config.run.restarts}", f"--local-addr={address}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=yolov3", f"--log-dir={scratch}"),
        f"--rdzv-conf={meeting},join_timeout={join_seconds},last_call_timeout={_LAST_CALL_SECONDS}",
        *("-m", "pipeline", orders.work, *arguments),
    ]
    return command, variables


def _route_to(peer: str) -> tuple[str, str]:
    """Our address and interface on the way there. A machine's own name often gives loopback, which no peer reaches."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))  # This sends nothing.
            address = probe.getsockname()[0]
    except OSError as error:
        raise UserError(
            f"{socket.gethostname()} has no way to {peer}: {error}. Name the nodes by IPv4 address."
        ) from None
    interfaces = psutil.net_if_addrs().items()
    return address, next(name for name, own in interfaces if any(entry.address == address for entry in own))

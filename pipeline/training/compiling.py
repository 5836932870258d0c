"""torch.compile for the step: one graph for the network and one for the loss at each input size."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from pipeline.data.batch import Targets
from pipeline.filesystem.files import cache_dir, fingerprint, write_bytes
from pipeline.loss.losses import Loss, Terms
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.training.ddp import synchronises_batch_norm

logger = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING, _MINUTES_WORTH_COMPILING = 5000, 30
_MOST_GRAPHS = 128  # for all sizes of input and of micro-batch


def should_compile(plan: Plan, world: World) -> bool:
    """Each input size is compiled apart, so each must be used for long enough to repay that."""
    train, dataset = plan.config.train, plan.dataset
    if train.compile is not None:
        return train.compile
    worth = train.minutes / _MINUTES_WORTH_COMPILING if train.minutes else dataset.total_steps / _STEPS_WORTH_COMPILING
    is_long = worth >= len(dataset.input_sizes)
    return world.device.type == "cuda" and is_long and not synchronises_batch_norm(train, world)


def compile_network(network: nn.Module, backend: str | Callable) -> None:
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    network.compile(backend=backend, dynamic=False)


def compile_loss(loss: Loss, backend: str | Callable) -> Callable[..., Terms]:
    """The graph takes any number of boxes."""
    compiled = torch.compile(loss.__call__, backend=backend, dynamic=False)

    def call(logits: Tensor, targets: Targets, *others: object) -> Terms:
        for tensor in targets:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return compiled(logits, targets, *others)  # type: ignore[arg-type]

    return call


@contextmanager
def keeping_compiled_code(plan: Plan, world: World) -> Iterator[None]:
    """torch's own cache is in a node's /tmp, which a scheduler empties. This copy is in the user's cache folder.

    It is not in the run folder, since resuming someone else's run must not run their code.
    """
    name = fingerprint([plan.card.architecture, plan.dataset.input_sizes, str(torch.__version__)])[:16]
    path = cache_dir() / "compiled" / name
    if world.is_main:
        logger.info("Compiling the network and the loss, which may take minutes. train.compile=false leaves that out.")
    start = time.monotonic()
    with suppress(OSError):
        torch.compiler.load_cache_artifacts(path.read_bytes())
    yield
    if world.is_main:
        logger.info(f"Compiled in {time.monotonic() - start:.0f} s.")
        with suppress(OSError):
            if saved := torch.compiler.save_cache_artifacts():
                write_bytes(path, saved[0])

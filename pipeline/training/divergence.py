"""Steps whose gradients are not finite: skipping one, and ending a run that has only such steps left."""

import torch
from torch import Tensor, nn

from pipeline.errors import UserError
from pipeline.runtime.distributed import World
from pipeline.training.state import TrainState

MAX_SKIPPED_STEPS = 8


def clip_gradients(state: TrainState, max_norm: float) -> Tensor:
    """Gives their norm. If that is not finite, they all become NaN, which makes the scaler skip the step."""
    parameters = [parameter for group in state.optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    norm = torch.where(norm.isfinite(), norm / state.scaler.scale(torch.ones_like(norm)), torch.nan)
    nn.utils.clip_grads_with_norm_(parameters, max_norm or torch.inf, norm)
    return norm


def require_few_skips(state: TrainState, step: int, is_last: bool) -> None:
    """One skipped step is a bad batch, or fp16 finding its scale. Many in a row are the end."""
    if (skipped := int(state.skipped_in_a_row)) >= (2 if is_last else MAX_SKIPPED_STEPS):
        raise _diverged(f"the {skipped} steps up to step {step} had non-finite gradients")


def require_sound_state(state: TrainState, world: World, step: int) -> None:
    require_few_skips(state, step, is_last=False)
    if world.any(not state.has_finite_weights())[0]:
        raise _diverged(f"the weights are not finite at step {step}")


def _diverged(cause: str) -> UserError:
    return UserError(
        f"Training diverged: {cause}. Start a new run with a lower optimizer.lr or a longer schedule.warmup_steps."
    )


class RunningStatistics:
    """BatchNorm updates its statistics in the forward pass, so skipping a step means putting them back."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers = buffers
        self._before = torch.cat(self._buffers) if self._buffers else None

    def restore(self) -> None:
        self.restore_unless(torch.tensor(False))

    def restore_unless(self, step_was_taken: Tensor) -> None:
        if self._before is not None:
            chosen = torch.where(step_was_taken, torch.cat(self._buffers), self._before)
            torch._foreach_copy_(self._buffers, chosen.split([len(buffer) for buffer in self._buffers]))

"""Everything that a step changes. With the step number, it is all that an exact resume needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pipeline.config.schema import OptimizerConfig
from pipeline.model.network import Network
from pipeline.training.ema import ModelEma
from pipeline.training.optim import build_optimizer


@dataclass(frozen=True)
class TrainState:
    network: Network
    optimizer: torch.optim.Optimizer
    ema: ModelEma
    scaler: torch.amp.GradScaler
    skipped_in_a_row: Tensor

    @classmethod
    def build(
        cls, network: Network, optimizer: OptimizerConfig, ema_decay: float, dtype: torch.dtype, device: torch.device
    ) -> "TrainState":
        # Only fp16 needs its loss scaled. But the scaler also skips a non-finite step with no wait for the GPU,
        # so the other precisions use one whose scale stays at 1.
        scaler = torch.amp.GradScaler(device.type, init_scale=1024.0 if dtype == torch.float16 else 1.0)
        skipped = torch.zeros((), dtype=torch.int64, device=device)
        return cls(network, build_optimizer(network, optimizer), ModelEma(network, ema_decay), scaler, skipped)

    def tensors(self) -> dict[str, Tensor]:
        """By name. All but the scaler's are the live tensors."""
        scaler = self.scaler.state_dict()
        return {
            **{f"network.{name}": tensor for name, tensor in self.network.state_dict().items()},
            **{f"average.{name}": tensor for name, tensor in self.ema.weights.items()},
            **{
                f"optimizer.{name}.{kind}": tensor
                for name, parameter in self.network.named_parameters()
                for kind, tensor in self.optimizer.state.get(parameter, {}).items()
            },
            "scaler.scale": torch.tensor(scaler["scale"]),
            "scaler.good_steps": torch.tensor(scaler["_growth_tracker"]),
            "skipped_in_a_row": self.skipped_in_a_row,
        }

    def rates(self) -> dict[str, float]:
        return {group["name"]: group["lr"] for group in self.optimizer.param_groups}

    def has_finite_weights(self) -> bool:
        weights = [tensor for tensor in self.network.state_dict().values() if tensor.is_floating_point()]
        return bool(torch.stack([tensor.sum() for tensor in weights]).isfinite().all())

    @cached_property
    def running_statistics(self) -> list[Tensor]:
        return [buffer for name, buffer in self.network.named_buffers() if name.endswith(("_mean", "_var"))]

    def statistics_names(self) -> set[str]:
        """BatchNorm statistics differ by rank and do not affect the gradient. Rank 0's are the ones that count."""
        return {f"{copy}.{name}" for name, _ in self.network.named_buffers() for copy in ("network", "average")}

    def restore(self, fill: Callable[[dict[str, Tensor]], None], dtype: torch.dtype) -> None:
        tensors = self.tensors()
        fill(tensors)
        if dtype == torch.float16:
            restored = {"scale": tensors["scaler.scale"].item(), "_growth_tracker": tensors["scaler.good_steps"].item()}
            self.scaler.load_state_dict(self.scaler.state_dict() | restored)

"""The exponential moving average (EMA) of the weights. It is what model files hold."""

import torch
from torch import Tensor, nn


class ModelEma:
    def __init__(self, network: nn.Module, decay: float) -> None:
        current = network.state_dict()
        self.weights: dict[str, Tensor] = {name: tensor.clone() for name, tensor in current.items()}
        averaged = [name for name, tensor in current.items() if tensor.is_floating_point()]
        self._averages, self._currents = [self.weights[name] for name in averaged], [current[name] for name in averaged]
        self._decay = decay

    def update(self, step: int) -> None:
        # Early on it spans about the last ninth of the run, so that a short run does not save its random start.
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._averages, self._currents, 1 - decay)

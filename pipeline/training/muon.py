"""Muon (Jordan et al., 2024): step along the momentum with its singular values made about equal."""

import math
from typing import Any

import torch
from torch import Tensor

_BLOCK_ROWS = 64  # The cost grows with the rows that are taken together, and the gain hardly does.
_ROUNDS = 4
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Each round maps a singular value x to ax + bx³ + cx⁵.
_UPDATE_RMS = 0.2  # about AdamW's, so that one rate serves both (Liu et al., arXiv 2502.16982)


class Muon(torch.optim.AdamW):
    """Groups that are marked `orthogonal` hold convolution kernels. The others are left to AdamW."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype) -> None:
        super().__init__(groups, lr=0, betas=betas, fused=True)
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # The scaler leaves these two as tensors, so a bad step is skipped with no wait for the GPU.
        taken, scale = 1 - getattr(self, "found_inf", 0), getattr(self, "grad_scale", 1)
        for group in self.param_groups:
            for kernel in group["params"] if group["orthogonal"] else ():
                if kernel.grad is None:
                    continue
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
                momentum, gradient, kernel.grad = self.state[kernel]["momentum"], kernel.grad, None
                momentum.lerp_(gradient.nan_to_num_().div_(scale), taken * (1 - group["betas"][0]))
                rate = taken * group["lr"]
                kernel.mul_(1 - rate * group["weight_decay"]).sub_(_direction(momentum, self._dtype).mul_(rate))
        super().step()


def _direction(momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """Each filter is a row, and blocks of rows are made orthogonal by Newton-Schulz rounds."""
    filters = momentum.permute(0, 2, 3, 1)  # the order in memory
    rows = _BLOCK_ROWS if len(filters) % _BLOCK_ROWS == 0 else len(filters)
    blocks = filters.reshape(len(filters) // rows, rows, -1)
    blocks = blocks.to(dtype) / (blocks.norm(dim=(1, 2), keepdim=True) + 1e-12).to(dtype)
    a, b, c = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = blocks @ blocks.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        blocks = factor @ blocks
    return blocks.mul_(_UPDATE_RMS * math.sqrt(max(blocks.shape[1:]))).view(filters.shape).permute(0, 3, 1, 2)

"""Muon (Jordan et al., 2024): step along the momentum with its singular values made about equal."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.sgd import sgd

_BLOCK_ROWS = 64  # The cost grows with the rows that are taken together, and the gain hardly does.
_ROUNDS = 4
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Each round maps a singular value x to ax + bx³ + cx⁵.
_UPDATE_RMS = 0.2  # about AdamW's, so that one rate serves both (Liu et al., arXiv 2502.16982)


class Muon(torch.optim.AdamW):
    """Groups that are marked `orthogonal` hold convolution kernels. The others are left to AdamW."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> None:
        super().__init__(groups, lr=0, betas=betas, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["orthogonal"] and (kernels := [kernel for kernel in group["params"] if kernel.grad is not None]):
                self._update(kernels, self._momenta(kernels, group["betas"][0]), group["lr"], group["weight_decay"])
        super().step()

    def _momenta(self, kernels: list[Tensor], beta: float) -> list[Tensor]:
        """Takes the gradients, so that AdamW passes over these kernels."""
        for kernel in kernels:
            self.state[kernel] = self.state[kernel] or {"momentum": torch.zeros_like(kernel)}
        momenta, gradients = [self.state[kernel]["momentum"] for kernel in kernels], [k.grad for k in kernels]
        # This step of SGD moves each momentum toward its gradient. Its fused form also unscales, and skips a bad step.
        scaling: dict[str, Any] = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        plain: dict[str, Any] = {"momentum_buffer_list": [], "momentum": 0, "dampening": 0, "nesterov": False}
        sgd(momenta, gradients, lr=1 - beta, weight_decay=1, maximize=True, fused=True, **scaling, **plain)  # type: ignore[arg-type]
        for kernel in kernels:
            kernel.grad = None
        return momenta

    def _update(self, kernels: list[Tensor], momenta: list[Tensor], rate: float, decay: float) -> None:
        # The scaler leaves this as a tensor, so a bad step is skipped with no wait for the GPU.
        taken = (1 - getattr(self, "found_inf", kernels[0].new_zeros(()))).squeeze()
        torch._foreach_mul_(kernels, 1 - rate * decay * taken)
        by_side = defaultdict(list)
        for kernel, momentum in zip(map(_blocks, kernels), map(_blocks, momenta), strict=True):
            by_side[_BLOCK_ROWS * math.ceil(kernel.shape[1] / _BLOCK_ROWS)].append((kernel, momentum))
        for side, pairs in by_side.items():
            grams = torch.cat([_padded(momentum.bmm(momentum.mT), side) for _, momentum in pairs])
            factors = (_orthogonalising(grams) * taken).split([len(kernel) for kernel, _ in pairs])
            for (kernel, momentum), factor in zip(pairs, factors, strict=True):
                _, rows, columns = kernel.shape
                length = _UPDATE_RMS * math.sqrt(max(rows, columns))
                kernel.baddbmm_(factor[:, :rows, :rows], momentum, alpha=-rate * length)


def _blocks(kernel: Tensor) -> Tensor:
    """A view of a channels-last kernel as (blocks, rows, columns), with a filter in each row."""
    rows = _BLOCK_ROWS if len(kernel) % _BLOCK_ROWS == 0 else len(kernel)
    return kernel.permute(0, 2, 3, 1).view(len(kernel) // rows, rows, -1)


def _padded(grams: Tensor, side: int) -> Tensor:
    return pad(grams, (0, missing, 0, missing)) if (missing := side - grams.shape[1]) else grams


def _orthogonalising(grams: Tensor) -> Tensor:
    """For each X Xᵀ, the matrix by which Newton-Schulz rounds would multiply X.

    These matrices are small and of one shape, so the rounds take all the kernels at once. They need fp32.
    """
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    grams, product = grams / squared_norms, squared_norms.rsqrt()
    a, b, c = _POLYNOMIAL
    for number in range(_ROUNDS):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor.bmm(product) if number else factor * product
        if number < _ROUNDS - 1:
            grams = factor.bmm(grams).bmm(factor)
    return product

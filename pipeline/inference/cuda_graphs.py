"""Predicting on a GPU. Launching a network's kernels one by one takes longer than running them on a few images."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

Predict = Callable[[Tensor], tuple[Tensor, Tensor]]


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    canvases: Tensor
    outputs: tuple[Tensor, Tensor]


class GraphedPredict:
    """Takes canvases on the CPU. A batch size that comes a second time is recorded as a CUDA graph, and replayed."""

    def __init__(self, predict: Predict, device: torch.device) -> None:
        self._predict, self._device = predict, device
        self._seen: set[int] = set()
        self._recordings: dict[int, _Recording | None] = {}
        self._pool, self._in_use = torch.cuda.graph_pool_handle(), threading.Lock()  # The graphs share their memory.

    @torch.inference_mode()
    def __call__(self, canvases: Tensor) -> tuple[Tensor, Tensor]:
        with self._in_use, torch.cuda.device(self._device):
            if len(canvases) in self._seen and len(canvases) not in self._recordings:
                self._recordings[len(canvases)] = self._record(canvases.to(self._device))
            self._seen.add(len(canvases))
            if not (recording := self._recordings.get(len(canvases))):
                return self._predict(canvases.to(self._device))
            recording.canvases.copy_(canvases)
            recording.graph.replay()
            return recording.outputs[0].clone(), recording.outputs[1].clone()

    def _record(self, canvases: Tensor) -> _Recording | None:
        """None for a backbone that reads values back from the GPU, which a graph cannot do."""
        graph = torch.cuda.CUDAGraph()
        # The outer stream is put back even when a failed recording leaves the inner one set.
        with suppress(RuntimeError), torch.cuda.stream(torch.cuda.current_stream()):
            with torch.cuda.graph(graph, self._pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
                outputs = self._predict(canvases)
            return _Recording(graph, canvases, outputs)
        return None

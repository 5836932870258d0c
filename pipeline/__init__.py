"""Distributed YOLOv3 training with exact resume and experiment tracking."""

import importlib
from typing import TYPE_CHECKING

from pipeline.errors import TrainingFailed, UserError

__all__ = ["Detections", "Detector", "Run", "TrainingFailed", "UserError", "evaluate", "export", "train"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from pipeline.api import Run, evaluate, export, train
    from pipeline.inference.detector import Detections, Detector
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `yolov3 --help` does not wait for torch.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "inference.detector" if name in ("Detections", "Detector") else "api"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

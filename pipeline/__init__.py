"""Distributed YOLOv3 training with exact resume and experiment tracking."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.inference.detector import Detector

__all__ = ["Detector"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Imported on first use, so that `yolov3 --help` does not wait for torch.
    if name == "Detector":
        from pipeline.inference.detector import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

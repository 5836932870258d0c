"""The losses. A user's own loss subclasses one of these."""

from pipeline.loss.anchor_free import AnchorFreeLoss
from pipeline.loss.anchors import AnchorLoss
from pipeline.loss.losses import Loss

__all__ = ["AnchorFreeLoss", "AnchorLoss", "Loss"]

"""The loss for a head."""

from pipeline.config.schema import LossConfig
from pipeline.loss.anchor_free import AnchorFreeLoss
from pipeline.loss.anchors import ClassicLoss, DefaultLoss, PaperLoss
from pipeline.loss.losses import Loss
from pipeline.model import specs


def build_loss(config: LossConfig, head: specs.AnchorHead | specs.AnchorFreeHead) -> Loss:
    match config.name:
        case "default":
            return AnchorFreeLoss(config) if isinstance(head, specs.AnchorFreeHead) else DefaultLoss(config)
        case "classic":
            return ClassicLoss(config)
        case "paper":
            return PaperLoss(config)

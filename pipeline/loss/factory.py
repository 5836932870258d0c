"""From `loss.name` to a loss."""

import inspect

from pipeline.config.plugins import import_object
from pipeline.config.schema import LossConfig
from pipeline.errors import UserError
from pipeline.loss.anchor_free import AnchorFreeLoss
from pipeline.loss.anchors import AnchorLoss, ClassicLoss, PaperLoss
from pipeline.loss.losses import Loss
from pipeline.model import specs


def named_loss(name: str) -> type[Loss] | None:
    """None for `default`, which depends on the head."""
    match name:
        case "default":
            return None
        case "classic":
            return ClassicLoss
        case "paper":
            return PaperLoss
    loss = import_object(name, "loss.name")
    if not (inspect.isclass(loss) and issubclass(loss, Loss) and hasattr(loss, "needs_anchors")):
        raise UserError(f"loss.name: {name} is not a loss. Subclass AnchorFreeLoss or AnchorLoss from pipeline.loss.")
    return loss


def build_loss(config: LossConfig, head: specs.AnchorHead | specs.AnchorFreeHead) -> Loss:
    default = AnchorFreeLoss if isinstance(head, specs.AnchorFreeHead) else AnchorLoss
    return (named_loss(config.name) or default)(config)

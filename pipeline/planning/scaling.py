"""How a recipe's rates and decays follow the batch, so that an epoch does the same at any batch size."""

import math

from pipeline.config.schema import Config

SCALED_KEYS = ("optimizer.lr", "optimizer.backbone_lr", "optimizer.weight_decay", "train.average_decay")
_LARGEST_ADAPTIVE_GAIN = 2  # Once a gradient has little noise, curvature limits the rate (arXiv 1812.06162).


def scaled_values(config: Config) -> dict[str, float]:
    """Empty at the recipe's own batch."""
    optimizer, train = config.optimizer, config.train
    if (ratio := train.global_batch / (train.reference_batch or train.global_batch)) == 1:
        return {}
    # SGD's step is in proportion to the gradient (arXiv 1706.02677). The others divide by its noise (arXiv 2205.10287).
    rate = ratio if optimizer.name in ("sgd", "nesterov") else min(math.sqrt(ratio), _LARGEST_ADAPTIVE_GAIN)
    # An epoch has fewer steps, so the weights and their EMA must each forget more in one.
    decay = ratio / rate if optimizer.name in ("adamw", "muon") else 1
    values = [
        optimizer.lr * rate,
        optimizer.backbone_lr and optimizer.backbone_lr * rate,
        optimizer.weight_decay * decay,
        train.average_decay**ratio,
    ]
    return {key: float(f"{value:.6g}") for key, value in zip(SCALED_KEYS, values, strict=True) if value}

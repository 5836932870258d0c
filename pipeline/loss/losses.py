"""What every loss is: an assignment, a choice of terms and a way to divide them.

Every divisor is a count over the global batch. So the losses of all ranks and micro-batches simply add up, and the
gradient does not depend on how the batch was split.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from pipeline.config.schema import LossConfig
from pipeline.data.batch import Targets
from pipeline.loss.assign import Assignment
from pipeline.model.heads.base import Decoder

Terms = dict[str, Tensor]


class GlobalCounts(NamedTuple):
    images: int
    labels: Tensor  # `Loss.count`, summed over the ranks


@dataclass(frozen=True)
class Loss[HeadDecoder: Decoder](ABC):
    config: LossConfig
    needs_anchors: ClassVar[bool]  # which of the two heads it trains

    def count(self, targets: Targets, decoder: HeadDecoder, /) -> Tensor:
        """What these images add to the divisor. The ranks sum it during the first forward pass of a step."""
        return targets.present.sum()

    @abstractmethod
    def assign(self, logits: Tensor, targets: Targets, decoder: HeadDecoder, /) -> Assignment: ...

    @abstractmethod
    def terms(self, logits: Tensor, wanted: Assignment, decoder: HeadDecoder, counts: GlobalCounts, /) -> Terms:
        """Divided, but not yet weighted."""

    def __call__(self, logits: Tensor, targets: Targets, decoder: HeadDecoder, counts: GlobalCounts) -> Terms:
        """The terms, and their weighted sum as "loss"."""
        terms = self.terms(logits, self.assign(logits, targets, decoder), decoder, counts)
        weights = {"objectness": self.config.objectness, "class": self.config.classes}
        weighted = [weights.get(name, self.config.box) * value for name, value in terms.items()]
        return {"loss": sum(weighted[1:], weighted[0]), **terms}

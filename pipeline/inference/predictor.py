"""The network with its decoder, as it is deployed."""

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.inference.voting import BoxVoting
from pipeline.model.heads.anchor_free import Points
from pipeline.model.network import Network, network_input


class Predictor(nn.Module):
    """Takes over a network, and folds its BatchNorm."""

    def __init__(self, network: Network, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.fold_batch_norm().requires_grad_(False)
        self.network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._decoder, self._dtype = network.decoder(size, device), dtype
        self._voting = BoxVoting(self._decoder) if isinstance(self._decoder, Points) else None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From what `Network` takes to corners (images, predictions, 4) and scores (images, predictions, classes)."""
        logits = self.network(images.to(self._dtype))
        corners, scores = self._decoder.decode(logits), self._decoder.scores(logits)
        return self._voting(corners, scores) if self._voting else corners, scores

    @torch.inference_mode()
    def predict(self, canvases: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, from uint8 (images, height, width, 3)."""
        return self(network_input(canvases, self._dtype))


def difference(outputs: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> float:
    """The largest one between two results of `predict`: in a score, or as a share of the extent of the boxes."""
    extent = expected[0].abs().amax(dim=2, keepdim=True).clamp(min=expected[0].abs().median() * 2)
    return float(
        torch.maximum(((outputs[0] - expected[0]) / extent).abs().max(), (outputs[1] - expected[1]).abs().max())
    )

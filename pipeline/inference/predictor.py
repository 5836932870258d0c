"""The network with its decoder, as it is deployed."""

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model.network import Network, network_input


class Predictor(nn.Module):
    """Takes over a network, and folds its BatchNorm."""

    def __init__(self, network: Network, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.fold_batch_norm().requires_grad_(False)
        self.network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._decoders, self._device, self._dtype = network.decoders(size, device), device, dtype

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From what `Network` takes to corners (images, predictions, 4) and scores (images, predictions, classes)."""
        outputs = list(zip(self._decoders, self.network(images), strict=True))
        corners = [decoder.decode(logits) for decoder, logits in outputs]
        scores = [decoder.scores(logits) for decoder, logits in outputs]
        return torch.cat(corners, dim=1), torch.cat(scores, dim=1)

    @torch.inference_mode()
    def predict(self, canvases: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, from uint8 (images, height, width, 3) on the CPU."""
        return self(network_input(canvases.to(self._device), self._dtype))

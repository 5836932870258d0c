"""OpenCV 4's Darknet reader: an implementation that we did not write."""

import cv2
import numpy as np
import pytest
import torch


def opencv_predictor(cfg, weights):
    """A function like `Predictor.predict`."""
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        pytest.skip("OpenCV 5 has no Darknet reader")
    # OpenCV would otherwise zero every score under 0.2.
    text = cfg.read_text().replace("[yolo]", "[yolo]\nthresh=0")
    network = cv2.dnn.readNetFromDarknet(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    network.enableWinograd(False)

    def predict(canvases):
        count, height, width, _ = canvases.shape
        network.setInput(cv2.dnn.blobFromImages(list(canvases.numpy()), 1 / 255))
        heads = network.forward(network.getUnconnectedOutLayersNames())
        rows = torch.from_numpy(np.concatenate([head.reshape(count, -1, head.shape[-1]) for head in heads], axis=1))
        centres, sizes = rows[..., :2] * torch.tensor([width, height]), rows[..., 2:4] * torch.tensor([width, height])
        return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1), rows[..., 5:]

    return predict

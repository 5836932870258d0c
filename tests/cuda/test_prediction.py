import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pipeline
from pipeline import Detector
from pipeline.inference.cuda_graphs import GraphedPredict
from pipeline.inference.postprocess import select_detections
from support import GPU, needs_cuda

pytestmark = needs_cuda


@pytest.fixture
def photos(scenes):
    return sorted((scenes / "val").glob("*.jpg"))[:16]


@pytest.mark.parametrize("conf", [0.0, 0.5, 1.0])
def test_a_gpu_selects_what_a_cpu_does(conf):
    torch.manual_seed(0)
    corners, scores = torch.rand(3, 300, 2).repeat(1, 1, 2) * 30 + torch.tensor([-9, -9, 20, 20]), torch.rand(3, 300, 5)
    scores[1] /= 4
    found = select_detections(corners.to(GPU), scores.to(GPU), conf, 0.45, 20)
    torch.testing.assert_close(found, select_detections(corners, scores, conf, 0.45, 20))


def test_threads_that_share_a_detector_get_the_boxes_of_a_cpu(model, photos):
    on_gpu, on_cpu = (Detector.load(model, device=device, precision="fp32", conf=0.1) for device in ("cuda", "cpu"))
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(on_gpu, photos), *on_gpu(photos), *on_gpu(photos)]
    for found, expected in zip(results, on_cpu(photos) * 3, strict=True):
        np.testing.assert_allclose(found.boxes[:1], expected.boxes[:1], atol=0.5)
    assert sum(map(len, results)) > len(results)


def test_a_batch_waits_for_the_gpu_a_few_times_in_all(model, photos):
    detector = Detector.load(model, device="cuda", conf=0.001)
    detector(photos), detector(photos)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as waits:
            detector(photos)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= len(waits) <= 3


def test_a_network_that_reads_values_back_still_predicts():
    predict = GraphedPredict(lambda canvases: (canvases * canvases.max().item(), canvases), GPU)
    for value in range(1, 5):
        assert predict(torch.full((2, 3), value))[0].tolist() == [[value**2] * 3] * 2
    assert torch.rand(9, device=GPU).isfinite().all()


def test_the_fast_precision_has_the_ap_of_fp32(model, shards):
    fast, exact = (
        pipeline.evaluate(model, data=shards / "val", device="cuda", precision=name) for name in ("auto", "fp32")
    )
    assert exact["AP"] > 0.2 and fast["AP"] == pytest.approx(exact["AP"], abs=0.01)

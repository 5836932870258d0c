"""A model's AP in fp32 and in bf16.

Without bf16 instructions torch's convolutions are too slow for this. They then take their bf16 inputs in fp32 and round
the result, as the instructions do.
"""

import sys

import torch
from torch.nn import functional

import pipeline
from pipeline.runtime.hardware import has_bf16_instructions

convolve = functional.conv2d


def widened(features, weight, bias, *geometry):
    return convolve(features.float(), weight.float(), bias if bias is None else bias.float(), *geometry).to(
        features.dtype
    )


if not (has_bf16_instructions() or torch.cuda.is_available()):
    functional.conv2d = widened
model, dataset = sys.argv[1:]
for precision in ("fp32", "bf16"):
    print(f"{precision}: AP {pipeline.evaluate(model, dataset, precision=precision)['AP']:.4f}", flush=True)

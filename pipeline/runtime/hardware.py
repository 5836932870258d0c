"""Choosing a device and a precision from what the hardware reports."""

import torch

from pipeline.config.schema import Precision
from pipeline.errors import UserError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_device(name: str, index: int = 0) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. `index` is the GPU to take when the name gives none."""
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or (number and not number.isdecimal()):
        raise UserError(f"'{name}' is not a device. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, visible = int(number or index), torch.cuda.device_count()
    if index >= visible:
        raise UserError(f"Device cuda:{index} is needed, and {visible} GPUs are visible. Use fewer GPUs, or the cpu.")
    return torch.device("cuda", index)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        if precision not in _DTYPES:
            raise UserError(f"'{precision}' is not a precision. Use auto, {', '.join(_DTYPES)}.")
        return _DTYPES[precision]
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        # Ampere brought bf16, and Volta the tensor cores that make fp16 worth its scaler.
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    # Emulated bf16 is slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)

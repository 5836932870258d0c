"""Choosing a device and a precision from what the hardware reports."""

import re
import warnings
from pathlib import Path

import torch

from pipeline.config.schema import Precision
from pipeline.errors import UserError

_OTHER_BUILD = "install a torch for an older CUDA: make setup TORCH_INDEX=https://download.pytorch.org/whl/cu126."
_CPU_INFO = Path("/proc/cpuinfo")
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_device(name: str, index: int = 0) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. `index` is the GPU to take when the name gives none."""
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or (number and not number.isdecimal()):
        raise UserError(f"'{name}' is not a device. Use auto, cpu, cuda or cuda:N.")
    if kind != "cpu":
        require_working_driver()
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, visible = int(number or index), torch.cuda.device_count()
    if index >= visible:
        raise UserError(f"Device cuda:{index} is needed, and {visible} GPUs are visible. Use fewer GPUs, or the cpu.")
    _require_kernels_for(index)
    return torch.device("cuda", index)


def require_working_driver() -> None:
    """torch counts GPUs through NVML, which also sees those that its own CUDA runtime cannot start."""
    with warnings.catch_warnings(record=True, action="always") as causes:
        is_broken = torch.cuda.device_count() > 0 and not torch.cuda.is_available()
    if is_broken:
        cause = "".join(f" ({str(cause.message).partition('. ')[0]})" for cause in causes[:1])
        raise UserError(
            f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} on this machine's GPUs{cause}. "
            f"Upgrade the NVIDIA driver (CUDA 13 needs 580), or {_OTHER_BUILD} "
            "To use the CPU, give train.device=cpu or --device cpu."
        )


def _require_kernels_for(index: int) -> None:
    major, minor = torch.cuda.get_device_capability(index)
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"{torch.cuda.get_device_name(index)} is too old for torch {torch.__version__}, which has no code for "
            f"compute capability {major}.{minor}. Use a newer GPU, or {_OTHER_BUILD}"
        )


def describe_device(device: torch.device, wants_cpu: bool) -> str:
    """Raises if the machine has NVIDIA's driver, and this build of torch cannot use any GPU."""
    driver = re.search(r"\d{3}\.[\d.]+", _DRIVER_FILE.read_text()) if _DRIVER_FILE.exists() else None
    if device.type == "cpu":
        if driver and not wants_cpu and torch.version.cuda is None:
            raise UserError(f"torch {torch.__version__} is built without CUDA. Delete .venv, and run: make setup")
        return f"CPU with {torch.get_num_threads()} threads, torch {torch.__version__}"
    gpu, driver_text = torch.cuda.get_device_properties(device), f", driver {driver[0]}" if driver else ""
    return f"{gpu.name} with {gpu.total_memory / 1e9:.0f} GB, torch {torch.__version__}{driver_text}"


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
    return torch.bfloat16 if has_bf16_instructions() else torch.float32


def has_bf16_instructions() -> bool:
    """The kernel says, since torch's own test is private."""
    return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)

"""Declaring a setting, and reading one whose value is a list of names."""

import copy
import math
from dataclasses import field
from typing import Any

from pipeline.errors import UserError


def setting(default: Any, meaning: str, low: float = -math.inf, high: float = math.inf, *, free: bool = False) -> Any:
    """A `free` setting leaves the batches and the schedule alone, so it may change when a run resumes."""
    metadata = {"meaning": meaning, "low": low, "high": high, "free": free}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


def as_written(key: str, text: str) -> Any:
    """A list or a mapping whose words stay text: YAML would turn `007` into 7 and `no` into False."""
    import yaml  # `--help` does without it.

    try:
        return yaml.load(text if text.startswith(("[", "{")) else f"[{text}]", yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{key}: cannot read '{text}'. Write a list such as [a,b], and quote odd names.") from None

"""The user's own code, which a config names by import path: `module:name`, or `module.name`."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, did_you_mean

_NAME = r"[^\W\d]\w*"
_IMPORT_PATH = re.compile(rf"({_NAME}(?:\.{_NAME})*)[:.]({_NAME})")
_NOT_THE_USERS = ("<frozen", sys.prefix + "/lib", sys.base_prefix + "/lib", str(Path(__file__).parent.parent))


def is_import_path(text: str) -> bool:
    return _IMPORT_PATH.fullmatch(text) is not None


def module_of(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[0]


def import_object(path: str, key: str) -> Any:
    """The function or class at an import path. `key` is the setting that gave the path."""
    if not (parts := _IMPORT_PATH.fullmatch(path)):
        raise UserError(f"{key}: '{path}' is not an import path. Write module:name, such as my_parts:blur.")
    module_name, name = parts.groups()
    if module_name == "__main__":
        raise UserError(f"{key}: worker processes cannot import {path}. Move {name} to a module of its own.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Last, so that it hides no installed package.
    importlib.invalidate_caches()  # A notebook may have written the module a moment ago.
    remedy = "Keep the module in the current folder or on PYTHONPATH, and check that it imports."
    with blaming(f"{key}: {module_name} cannot be imported", remedy):
        module = importlib.import_module(module_name)
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{key}: {module_name} has no function or class '{name}'.{did_you_mean(name, vars(module))}")
    return found


@contextmanager
def blaming(subject: str, remedy: str) -> Iterator[None]:
    """Report an exception in the user's code as their mistake, so that the job is not restarted for it."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        where = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
        raise UserError(f"{subject} ({type(error).__name__}{where}: {error}). {remedy}") from error

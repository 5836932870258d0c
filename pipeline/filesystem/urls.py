"""Telling URLs from paths, and keeping their secrets out of whatever is shown or saved."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import UserError

HIDDEN = "_secret_"
_SECRETS_VARIABLE = "YOLOV3_SECRET_ARGUMENTS"
_URL = r"[a-zA-Z][\w+.-]+://"


def is_url(location: str) -> bool:
    return re.match(_URL, location) is not None


def local_path(location: str | Path, key: str = "") -> Path:
    """As a path, `s3://bucket` would quietly become a local folder named `s3:`."""
    if is_url(str(location)):
        raise UserError(
            f"{key}{': ' * bool(key)}{without_secrets(str(location))} is a URL. Give a path on this machine."
        )
    return Path(location)


def without_secrets(text: str) -> str:
    """The same text, with the password and the query of each URL in it hidden."""
    text = re.sub(rf"({_URL})[^/\s]*@", rf"\1{HIDDEN}@", text)
    return re.sub(rf"({_URL}[^?\n]*\?)[^\s'\"]+", rf"\1{HIDDEN}", text)


def secrets_aside(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Arguments that any user may see in `ps`, and the environment from which our command restores them."""
    whole = {without_secrets(word): word for word in arguments if without_secrets(word) != word}
    return list(map(without_secrets, arguments)), {_SECRETS_VARIABLE: json.dumps(whole)} if whole else {}


def with_secrets(arguments: Sequence[str]) -> list[str]:
    whole = json.loads(os.environ.get(_SECRETS_VARIABLE, "{}"))
    return [whole.get(word, word) for word in arguments]

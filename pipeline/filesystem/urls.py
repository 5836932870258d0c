"""Telling URLs from paths, and keeping their secrets out of whatever is shown or saved."""

import re

HIDDEN = "_secret_"
_URL = r"[a-zA-Z][\w+.-]+://"


def is_url(location: str) -> bool:
    return re.match(_URL, location) is not None


def without_secrets(text: str) -> str:
    """The same text, with the password and the query of each URL in it hidden."""
    text = re.sub(rf"({_URL})[^/\s]*@", rf"\1{HIDDEN}@", text)
    return re.sub(rf"({_URL}[^?\n]*\?)[^\s'\"]+", rf"\1{HIDDEN}", text)

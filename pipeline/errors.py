"""The exceptions that the package raises, and phrases that their messages share."""

import difflib
from collections.abc import Iterable

_LEAST_LIKENESS = 0.65


class UserError(Exception):
    """A mistake that the user can put right. The message names the file or key, the cause and the remedy."""


class TrainingFailed(Exception):
    """A job crashed, and has no restarts left. The message has the first cause."""


class Outage(OSError):
    """Storage stayed away for longer than we wait. That is nobody's mistake, so a job is started again after it."""


class LostPeer(Exception):
    """Another rank has gone. This failure only follows from that one."""


def missing_extra(purpose: str, extra: str) -> UserError:
    return UserError(f"{purpose} needs the {extra} extra. In the project's folder, run: pip install '.[{extra}]'")


def near_match(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=_LEAST_LIKENESS)), None)


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence with a space before it, or nothing."""
    return f" Did you mean {prefix}{match}?" if (match := near_match(word, known)) else ""

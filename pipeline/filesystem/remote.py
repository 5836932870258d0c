"""fsspec's clients for web servers and object stores, and their errors in our terms."""

import errno
import functools
import logging
import os
from typing import Any

from pipeline.errors import UserError, missing_extra
from pipeline.filesystem.urls import without_secrets

EXTRAS = {"http": "", "https": "", "s3": "s3", "gs": "gcs"}  # what each scheme needs
_PAST_THE_END, _WORTH_ANOTHER_TRY = 416, (408, 409, 429)  # HTTP statuses
# By name, since each belongs to a library that may not be installed.
_BAD_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "RefreshError"}


def file_system(scheme: str) -> Any:
    """One for each process, since a client's connections do not survive a fork."""
    return _file_system(scheme, os.getpid())


@functools.cache
def _file_system(scheme: str, _process: int) -> Any:
    import fsspec

    uncached = {"skip_instance_cache": True, "use_listings_cache": False}
    options = {"encoded": True, "client_kwargs": {"trust_env": True}} if scheme.startswith("http") else {}
    try:
        return _plain_gcs(uncached) if scheme == "gs" else fsspec.filesystem(scheme, **uncached, **options)
    except ImportError:
        raise missing_extra(f"{scheme}://", EXTRAS[scheme]) from None


def _plain_gcs(options: dict[str, Any]) -> Any:
    """gcsfs's default class asks about each bucket over gRPC, which hangs workers that are forked afterwards."""
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    from gcsfs.core import GCSFileSystem

    class WithoutRetries(GCSFileSystem):  # Its own would spend half a minute on a refused credential.
        _request = getattr(GCSFileSystem._request, "__wrapped__", GCSFileSystem._request)

    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback beside each error that it raises.
    return WithoutRetries(token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None, **options)


def http_status(error: BaseException) -> int:
    """0 if no server answered. aiohttp, gcsfs and botocore each keep it elsewhere."""
    response = getattr(error.__cause__, "response", None)
    of_s3 = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    status = getattr(error, "status", None) or getattr(error, "code", None) or of_s3
    return status if isinstance(status, int) else 403 if str(error).startswith("Forbidden") else 0


def in_our_terms(error: Exception, place: object) -> Exception:
    """A missing file, a mistake, or a passing fault."""
    cause, status = " ".join(without_secrets(str(error)).split()) or type(error).__name__, http_status(error)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file", str(place))
    if status in _WORTH_ANOTHER_TRY or "RequestTimeout" in str(error.__cause__):
        return OSError(errno.EIO, cause, str(place))
    is_refused = isinstance(error, PermissionError) or type(error).__name__ in _BAD_CREDENTIALS
    if not is_refused and (status == _PAST_THE_END or getattr(error, "errno", None) == errno.EINVAL):
        return UserError(f"{place} is cut short, or not a valid address: {cause}. Check it, or copy it again.")
    if is_refused or 400 <= status < 500:
        return UserError(f"{place} was refused: {cause}. Check the credentials or the signature.")
    return OSError(errno.EIO, cause, str(place))

"""The requests in which S3 and GCS differ: listings with versions, and writes that name the version they replace.

Both show a write to all later reads and listings, and never show part of one. An object goes up in one request, since
the parts of a multipart upload would stay behind, unseen and paid for, after a kill.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from pipeline.filesystem.remote import file_system, http_status

TIMEOUT_SECONDS = 30
_LEAST_BYTES_PER_SECOND = 10**6
_PRECONDITION_FAILED = 412

ABSENT = ""  # the version of an object that does not exist


class Entry(NamedTuple):
    key: str  # A folder's ends in a slash.
    st_size: int = 0
    st_mtime: float = 0
    version: str = ABSENT


def transfer_seconds(size: int) -> float:
    return TIMEOUT_SECONDS + size / _LEAST_BYTES_PER_SECOND


def is_conflict(error: Exception, version: str) -> bool:
    """Whether a request failed because the object is not at the version that it named."""
    is_gone = isinstance(error, FileNotFoundError) and version != ABSENT
    return is_gone or isinstance(error, FileExistsError) or http_status(error) == _PRECONDITION_FAILED


class S3:
    def entries(self, bucket: str, prefix: str, recursive: bool, page: int) -> Iterator[Entry]:
        query: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": page}
        query |= {} if recursive else {"Delimiter": "/"}
        while True:
            found = self._call("list_objects_v2", **query)
            for item in found.get("Contents", ()):
                yield Entry(item["Key"], item["Size"], item["LastModified"].timestamp(), item["ETag"])
            yield from (Entry(folder["Prefix"]) for folder in found.get("CommonPrefixes", ()))
            if not found.get("IsTruncated"):
                return
            query["ContinuationToken"] = found["NextContinuationToken"]

    def read(self, bucket: str, key: str, span: range) -> bytes:
        """With a range, s3fs makes one request, and so cannot mix two versions."""
        limits = {"start": span.start, "end": span.stop, "timeout": transfer_seconds(len(span))}
        return file_system("s3").cat_file(f"{bucket}/{key}", **limits)

    def write(self, bucket: str, key: str, content: bytes, replaces: str | None) -> str:
        condition = {} if replaces is None else {"IfMatch": replaces} if replaces else {"IfNoneMatch": "*"}
        request = {"Bucket": bucket, "Key": key, "Body": content, **condition}
        return self._call("put_object", transfer_seconds(len(content)), **request)["ETag"]

    def delete(self, bucket: str, key: str, version: str) -> None:
        self._call("delete_object", Bucket=bucket, Key=key, IfMatch=version)

    def _call(self, method: str, timeout: float = TIMEOUT_SECONDS, **request: object) -> Any:
        return file_system("s3").call_s3(method, timeout=timeout, **request)


class Gcs:
    def entries(self, bucket: str, prefix: str, recursive: bool, page: int) -> Iterator[Entry]:
        query = {"prefix": prefix, "maxResults": page, "delimiter": None if recursive else "/"}
        while True:
            found = self._call("GET", "b/{}/o", bucket, json_out=True, **query)
            for item in found.get("items", ()):
                changed = datetime.fromisoformat(item["updated"]).timestamp()
                yield Entry(item["name"], int(item["size"]), changed, str(item["generation"]))
            yield from map(Entry, found.get("prefixes", ()))
            if not found.get("nextPageToken"):
                return
            query["pageToken"] = found["nextPageToken"]

    def read(self, bucket: str, key: str, span: range) -> bytes:
        url, wanted = file_system("gs").url(f"{bucket}/{key}"), {"Range": f"bytes={span.start}-{span.stop - 1}"}
        return self._call("GET", url, headers=wanted, timeout=transfer_seconds(len(span)))[1]

    def write(self, bucket: str, key: str, content: bytes, replaces: str | None) -> str:
        url = file_system("gs").base.replace("/storage/v1/", f"/upload/storage/v1/b/{bucket}/o")
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": None if replaces is None else replaces or "0"}
        body = {"data": content, "headers": {"Content-Type": "application/octet-stream"}}
        written = self._call("POST", url, json_out=True, timeout=transfer_seconds(len(content)), **body, **query)
        return str(written["generation"])

    def delete(self, bucket: str, key: str, version: str) -> None:
        self._call("DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=version)

    def _call(self, *request: str, **options: Any) -> Any:
        return file_system("gs").call(*request, **{"timeout": TIMEOUT_SECONDS} | options)


STORES: dict[str, S3 | Gcs] = {"s3": S3(), "gs": Gcs()}

"""S3 and GCS emulators on loopback."""

import contextlib
import functools
import http.server
import io
import logging
import threading
import time
import uuid
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from servers import serving


class S3Server:
    """moto, with one bucket. Like S3 it checks a condition and writes in one step, and drops a body that is cut."""

    def __init__(self, host="127.0.0.1", port=0, delay=0):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server
        from werkzeug.test import Client

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._writing = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self.delay, self.is_away, self.uploads, name = delay, False, [], uuid.uuid4().hex
        self.server = make_server(host, port, self._answer, threaded=True)
        self.endpoint, self.bucket = f"http://{host}:{self.server.server_port}", f"s3://{name}"
        Client(self._moto).put(f"{self.endpoint}/{name}", headers={"Authorization": _ANY_S3_SIGNATURE})

    def _answer(self, request, respond):
        time.sleep(self.delay)
        if is_upload := request["REQUEST_METHOD"] == "PUT":
            self.uploads.append(request["PATH_INFO"])
        length = int(request.get("CONTENT_LENGTH") or 0)
        request["wsgi.input"] = io.BytesIO(body := request["wsgi.input"].read(length))
        if self.is_away or len(body) < length:
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        is_conditional = "HTTP_IF_MATCH" in request or "HTTP_IF_NONE_MATCH" in request
        with self._writing if is_conditional or not is_upload else contextlib.nullcontext():
            return list(self._moto(request, respond))


_ANY_S3_SIGNATURE = "AWS4-HMAC-SHA256 Credential=testing/20270101/us-east-1/s3/aws4_request, Signature=0"


@contextlib.contextmanager
def s3_server(**options):
    with serving((s3 := S3Server(**options)).server):
        yield s3


def s3_environment(endpoint):
    """Dummy credentials, with every look-up off that could reach another address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


def gcs_environment(endpoint):
    return {"STORAGE_EMULATOR_HOST": endpoint, "NO_GCE_CHECK": "true"}


@contextlib.contextmanager
def gcs_server(bucket):
    """Gives the endpoint of gcp-storage-emulator, with what it lacks: `ifGenerationMatch`, order and empty objects."""
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler, _read_data
    from gcp_storage_emulator.storage import Storage

    class WithPreconditions(RequestHandler):
        def parse_request(self):
            super().parse_request()
            query, path = parse_qs(urlsplit(self.path).query), urlsplit(self.path).path
            name = query.get("name", [unquote(path.rpartition("/")[2])])[0]
            generation = str(self.storage.objects.get(bucket, {}).get(name, {}).get("generation", 0))
            if holds := query.get("ifGenerationMatch", [generation]) == [generation]:
                return holds
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            return self.send_error(412)

    class InOrder(Storage):
        def get_file_list(self, *query, **options):
            files, folders = super().get_file_list(*query, **options)
            return sorted(files, key=lambda file: file["name"]), folders

    create_bucket(bucket, storage := InOrder(use_memory_fs=True))
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(WithPreconditions, storage), False)
    server.request_queue_size = 128
    server.server_bind(), server.server_activate()
    bodies = mock.patch("gcp_storage_emulator.server._read_data", lambda *request: _read_data(*request) or b"")
    with bodies, serving(server) as endpoint:
        yield endpoint

"""Real stores on loopback: an S3 server, and a web server."""

import functools
import logging
import tempfile
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from tests.servers import free_port


def needs_s3(test):
    """Mark a test that uses `local_s3`."""
    quiet = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
    return pytest.mark.slow(quiet(test))


class S3:
    """`fs` is a client that caches nothing, and `requests` has the (method, path) of each request so far."""

    def __init__(self, port):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.port, self.requests = port, []
        self.refuses = lambda method, path: False  # Set it to have some requests denied.
        self._app = DomainDispatcherApplication(create_backend_app)
        self._turn = threading.Lock()  # moto's listing fails if a key is deleted meanwhile.

    def _answer(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        if not self.refuses(*request):
            with self._turn:
                return self._app(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def outage(self):
        """The port refuses connections during the block. The objects stay."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def keys(self, prefix):
        return [name.removeprefix(f"{prefix}/") for name in self.fs.find(prefix)]

    def fill(self, prefix, count):
        """Add empty objects, without the time that a request for each takes."""
        bucket, _, key = prefix.partition("/")
        for number in range(count):
            _backend().put_object(bucket, f"{key}/{number:05}", b"")


def _backend():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


@contextmanager
def local_s3(*buckets):
    """An S3 server with these empty buckets. In the block, `s3://` means it, for child processes too."""
    import s3fs

    server = S3(free_port())
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as empty:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            patch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": str(Path(empty, "config")),
            "AWS_SHARED_CREDENTIALS_FILE": str(Path(empty, "credentials")),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        server.start()
        try:
            server.fs = fsspec.filesystem("s3", use_listings_cache=False)
            for bucket in buckets:
                server.fs.mkdir(bucket)
            yield server
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.stop()
            _backend().reset()


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def web_server(folder, handler=Files):
    """Serve a folder with index pages, and yield its URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder))
    server.handle_error = lambda *_: None  # A client may hang up after the headers.
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

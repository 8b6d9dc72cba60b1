"""Uploads to a real MLflow server, behind a proxy that can be slow or fall silent."""

import http.client
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from mlflow.exceptions import MlflowException

from etude.schema.errors import ServiceFailed
from etude.tracking import connection, uploads
from tests.tracking.nights import etude_ui

TIMEOUT = 2


class Proxy(BaseHTTPRequestHandler):
    """Answers an upload late, as a server does that passes the file on to slow storage."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.command == "PUT":
            self.server.is_down = self.server.fails_in_upload
            time.sleep(TIMEOUT + 1)
        if self.server.is_down:
            self.server.closing.wait()
            return
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        self.send_response(answer.status)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = forward


@pytest.fixture
def proxy(copy_of_nights):
    with (
        etude_ui(copy_of_nights("served")) as url,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server,
    ):
        server.upstream, server.closing = urlsplit(url).netloc, threading.Event()
        server.is_down = server.fails_in_upload = False
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_an_upload_outlasts_the_timeout_while_the_server_is_alive(proxy, tmp_path, monkeypatch):
    client = connection.connect(f"http://127.0.0.1:{proxy.server_port}")
    run_id = client.create_run(client.create_experiment("uploads")).info.run_id
    (weights := tmp_path / "weights").write_bytes(content := os.urandom(30 * 10**6))
    monkeypatch.setenv(connection.TIMEOUT_VARIABLE, str(TIMEOUT))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(uploads, "_SECONDS_BETWEEN_PINGS", TIMEOUT)
    with pytest.raises(MlflowException, match="timed out"):
        client.log_artifact(run_id, str(weights), "plain")

    uploads.upload(client, run_id, weights, "checkpoint")
    assert os.environ[connection.TIMEOUT_VARIABLE] == str(TIMEOUT)
    fetched = client.download_artifacts(run_id, "checkpoint/weights", str(tmp_path))
    assert Path(fetched).read_bytes() == content

    proxy.fails_in_upload = True
    with pytest.raises(ServiceFailed, match="did not answer"):
        uploads.upload(client, run_id, weights, "lost")

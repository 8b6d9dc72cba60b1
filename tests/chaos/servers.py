"""Real servers, each behind a proxy that can spoil its answers."""

import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import httpx2

from etude.utils.processes import child_process
from tests.support.processes import free_port, wait_until

SLOW_SECONDS = 8
REFUSAL = (
    b"HTTP/1.1 %d Fault\r\nretry-after-ms: 200\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
)


class Service(ThreadingTCPServer):
    """`fault` is None, a status, "slow", "half" or "down"."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, command, **options):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url, self.port = f"http://127.0.0.1:{self.server_address[1]}", free_port()
        self.command, self.options = [*command, f"--port={self.port}"], options
        self.fault, self.spoiled, self.running = None, 0, ExitStack()

    def start(self):
        self.process = self.running.enter_context(child_process(self.command, **self.options))

    def wait(self):
        wait_until(self.is_up, seconds=300)

    def is_up(self):
        assert self.process.poll() is None, self.command
        with suppress(httpx2.HTTPError), socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                return httpx2.get(f"{self.url}/health", trust_env=False).is_success
        return False


@contextmanager
def service(command, **options):
    with Service(command, **options) as server, server.running:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        server.start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay(BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as real:
            for end in (real, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_requests, args=(real,), daemon=True).start()
            try:
                while (chunk := real.recv(1 << 16)) and self.pass_answer(chunk):
                    pass
            finally:
                self.request.shutdown(socket.SHUT_RDWR)

    def pass_requests(self, real):
        with suppress(OSError):
            while chunk := self.request.recv(1 << 16):
                if self.server.fault == "down":
                    self.server.spoiled += 1
                    break
                real.sendall(chunk)
        with suppress(OSError):
            real.shutdown(socket.SHUT_RDWR)

    def pass_answer(self, chunk):
        """Whether the connection goes on."""
        fault = self.server.fault
        if fault == "half" and not chunk.endswith(b"\r\n\r\n"):
            self.server.spoiled += 1
            self.request.sendall(chunk[:-20])
            return False
        if fault in (429, 500, "slow") and chunk.startswith(b"HTTP/"):
            self.server.spoiled += 1
            if fault != "slow":
                self.request.sendall(REFUSAL % fault)
                return False
            time.sleep(SLOW_SECONDS)
        self.request.sendall(chunk)
        return True

"""A TLS proxy on loopback that serves a gateway under a path prefix, and fails when told to."""

import json
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PREFIX = "/team/llm"
BAD_GATEWAY = b"<html><body><h1>502 Bad Gateway</h1></body></html>"


class Proxy(ThreadingHTTPServer):
    """`faults` maps the start of a request line, such as "POST /v1/events", to what happens to it:

    "refuse" answers 502, "lose_reply" does so after passing it on, and "hold_reply" waits for its removal.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"https://127.0.0.1:{self.server_port}{PREFIX}"
        self.faults = {}
        self.strays = []  # paths outside the prefix
        self.submissions = []  # each accepted request to /v1/streams, with the `streams` of its reply

    def fault(self, line):
        return next((fault for start, fault in list(self.faults.items()) if line.startswith(start)), None)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(OSError):  # the browser left
            super().handle()

    def log_message(self, *arguments):
        pass

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        if not self.path.startswith(PREFIX):
            proxy.strays.append(self.path)
            return self.reply(404)
        path = self.path.removeprefix(PREFIX) or "/"
        line = f"{self.command} {path}"
        if (fault := proxy.fault(line)) == "refuse":
            return self.reply(502)
        headers = [(name, value.encode("latin-1")) for name, value in self.headers.items() if name != "Host"]
        answer = proxy.upstream.request(self.command, path, headers=headers, content=body)
        if line == "POST /v1/streams" and answer.is_success:
            proxy.submissions.append(json.loads(body) | answer.json())
        if fault == "lose_reply":
            return self.reply(502)
        while proxy.fault(line) == "hold_reply":
            time.sleep(0.02)
        self.reply(answer.status_code, answer.headers, answer.content)

    do_GET = do_POST = do_DELETE = relay

    def reply(self, status, headers=None, body=BAD_GATEWAY):
        self.send_response_only(status)
        for name, value in (headers or {"content-type": "text/html", "content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def run_proxy(upstream_url, folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with (
        httpx.Client(base_url=upstream_url, timeout=120, trust_env=False) as upstream,
        Proxy(upstream) as proxy,
    ):
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()

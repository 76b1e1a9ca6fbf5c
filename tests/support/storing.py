"""Configurations, folders and a faulty front for the tests of storage."""

import http.client
import json
import os
import shlex
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from loaderbench.settings import Choice, Config

REFUSALS = {
    "busy": (503, "SlowDown"),
    "denied": (403, "AccessDenied"),
    "archived": (403, "InvalidObjectState"),
    "expired": (400, "ExpiredToken"),
}


def config(storage="local", network="direct", cache="warm", shape=None, **knobs):
    groups = {name: Choice("none") for name in ("loader", "dataset", "model", "transform", "protocol")}
    groups |= {"storage": Choice(storage, knobs), "network": Choice(network, shape or {})}
    scalars = {"workers": 0, "batch_size": 4, "gpus": 0, "ranks": 1, "filter": "none", "decoder": "pil"}
    scalars |= {"phase": "train", "sharding": "auto", "rect": False, "shuffle": True, "seed": 0}
    return Config(cache=cache, **groups, **scalars)


def folder_of(path, count=5, size=10_000):
    for index in range(count):
        file = path / str(index % 3) / f"{index}.bin"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(size))
    (path / "manifest.json").write_text("{}")
    return path


@contextmanager
def closed_port():
    """An endpoint that refuses connections: the port is ours, and nothing listens on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def private_authority(folder):
    """The TLS context of a server on loopback, and the bundle without which no client trusts it."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for options in (
        "-subj /CN=authority -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem",
        "-subj /CN=store -CA ca.pem -CAkey ca.key -keyout store.key -out store.pem "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "store.pem", folder / "store.key")
    return context, str(folder / "ca.pem")


def issue_brief_keys(folder, access_key, secret_key, minutes=5):
    """Have the profile `brief` give these keys. In their last 15 minutes boto3 asks for new ones at every request."""
    expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
    keys = {"Version": 1, "AccessKeyId": access_key, "SecretAccessKey": secret_key, "Expiration": expiry}
    (folder / "keys.json").write_text(json.dumps(keys))
    command = shlex.join(["cat", str(folder / "keys.json")])
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[profile brief]\ncredential_process={command}")


def survivors(processes, seconds=10):
    deadline = time.monotonic() + seconds
    while (alive := [process for process in processes if _is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def front(endpoint, fault=lambda method, path: None, tls=None, edit=lambda headers, body: body):
    """Stands before a real server. `fault` may answer a request with one of `REFUSALS`, or with "cut" (half the body).

    `edit` may change a reply's body. The server that is yielded has `.endpoint`, `.seen` (the requests' methods and
    paths) and `.headers` (theirs).
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def forward(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.command, self.path))
            server.headers.append(self.headers)
            verdict = fault(self.command, self.path)
            if verdict in REFUSALS:
                status, code = REFUSALS[verdict]
                body = f"<Error><Code>{code}</Code><Message>Not now</Message></Error>".encode()
                headers = [("Content-Length", str(len(body)))]
            else:
                with closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as behind:
                    behind.request(self.command, self.path, sent or None, dict(self.headers))
                    reply = behind.getresponse()
                    status, body = reply.status, edit(self.headers, reply.read())
                    length = reply.getheader("Content-Length", "0") if self.command == "HEAD" else str(len(body))
                    headers = [
                        each for each in reply.getheaders() if each[0] not in ("Transfer-Encoding", "Content-Length")
                    ]
                    headers += [("Content-Length", length)]
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if verdict == "cut" else body)
            self.close_connection = verdict == "cut"

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with serving(Handler, tls) as server:
        server.seen, server.headers = [], []
        yield server


@contextmanager
def serving(handler, tls=None):
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), handler) as server:
        server.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""An HTTP server on loopback that can break off, as real ones do."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from loaderbench.datasets.sources.download import Download


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        if self.path not in server.files:
            self.send_error(404)
            return
        start = start if server.resumes else 0
        body = server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cuts.pop(0)] if server.cuts else body)

    def log_message(self, *_):
        pass


class DownloadServer(HTTPServer):
    """`cuts` says after how many bytes each of the next answers ends. `requests` holds (path, first byte asked)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.cuts, self.resumes = {}, [], [], True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def offer(self, name, content):
        self.files[f"/{name}"] = content
        return Download(
            f"http://127.0.0.1:{self.server_port}/{name}", len(content), hashlib.sha256(content).hexdigest()
        )

import pytest

from download_server import DownloadServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with DownloadServer() as server:
        yield server
        server.shutdown()

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import tasksuite as ts
from tasksuite import data

CONTENT = bytes(range(256)) * 40
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
RESPONSES = {"/complete": CONTENT, "/page": b"<html>Sign in</html>", "/truncated": CONTENT[:100]}


@pytest.fixture
def server_url(monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in RESPONSES else 404)
            self.end_headers()
            self.wfile.write(RESPONSES.get(self.path, b""))

    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TASKSUITE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached(server_url):
    assert data.fetch_file("set", "a.zip", f"{server_url}/complete", CHECKSUM).read_bytes() == CONTENT
    assert data.fetch_file("set", "a.zip", f"{server_url}/missing", CHECKSUM).read_bytes() == CONTENT


@pytest.mark.parametrize(("path", "cause"), [("page", "checksum"), ("truncated", "checksum"), ("missing", "HTTPError")])
def test_invalid_response_is_refused_and_leaves_no_file(server_url, tmp_path, path, cause):
    with pytest.raises(ts.UsageError, match=f"{cause}.*TASKSUITE_DATA/set/"):
        data.fetch_file("set", "a.zip", f"{server_url}/{path}", CHECKSUM)
    assert not any(entry.is_file() for entry in tmp_path.rglob("*"))


def test_file_in_the_data_directory_is_not_downloaded(server_url, tmp_path):
    local_file = tmp_path / "data/set/a.zip"
    local_file.parent.mkdir(parents=True)
    local_file.write_bytes(b"repacked")
    assert data.fetch_file("set", "a.zip", f"{server_url}/missing", CHECKSUM) == local_file


def test_cached_tensors_are_recomputed_only_if_corrupt(monkeypatch, tmp_path):
    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path))
    calls = []

    def create_tensors():
        calls.append(1)
        return {"x": torch.arange(100)}, "metadata"

    assert (
        data.load_cached_tensors("thing", create_tensors)[1]
        == data.load_cached_tensors("thing", create_tensors)[1]
        == "metadata"
    )
    assert len(calls) == 1
    path = tmp_path / "thing.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert torch.equal(data.load_cached_tensors("thing", create_tensors)[0]["x"], torch.arange(100))

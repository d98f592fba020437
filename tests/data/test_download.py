import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from diffpolicy.cli.main import main
from diffpolicy.data.io import download
from diffpolicy.data.io.download import PUSHT_MEMBER
from diffpolicy.data.io.zarr_source import ZarrSource


@pytest.fixture
def serve(monkeypatch):
    """Serves one reply on loopback, and returns the download command for it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    reply = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(reply["status"])
            self.send_header("Content-Length", str(len(reply["body"]) + reply["missing"]))
            self.end_headers()
            self.wfile.write(reply["body"])

        def log_message(self, *arguments):
            pass

    def start(body, status=200, missing=0):
        reply.update(body=body, status=status, missing=missing)
        return ["download", "pusht", "--url", f"http://127.0.0.1:{server.server_port}/pusht.zip"]

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield start
        server.shutdown()


def zipped(dataset=None, extra=None):
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
        for path in dataset.rglob("*") if dataset else []:
            archive.write(path, f"{PUSHT_MEMBER}/{path.relative_to(dataset)}")
        for name, content in (extra or {}).items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_a_download_is_ready_to_train_on_and_not_fetched_twice(serve, robot, capsys):
    assert main(serve(zipped(robot))) == 0
    assert ZarrSource(Path("data") / PUSHT_MEMBER).episode_lengths == [8, 6, 6]
    assert f"data.path=data/{PUSHT_MEMBER}" in capsys.readouterr().out
    assert main(serve(b"", status=500)) == 0


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        ({"body": b"", "status": 404}, "404"),
        ({"body": b"PK", "missing": 100}, "stopped at 2 of 102"),
        ({"body": b"<html>Sign in to this network</html>"}, "zip file"),
        ({"body": zipped(extra={"other": ""})}, "has no pusht/"),
        ({"body": zipped(extra={f"{PUSHT_MEMBER}/../../../escaped": ""})}, "not a zarr replay buffer"),
        ({"body": zipped(extra={f"{PUSHT_MEMBER}/.zgroup": '{"zarr_format": 2}'})}, "has no 'data'"),
        ({"body": zipped(extra={f"{PUSHT_MEMBER}/zeros": bytes(2 << 20)})}, "past the limit"),
    ],
)
def test_a_failed_download_leaves_nothing(serve, refused, tmp_path, monkeypatch, reply, named):
    monkeypatch.setattr(download, "MAX_BYTES", 1 << 20)
    assert named in refused(*serve(**reply))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "pusht"]

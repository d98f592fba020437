"""The real client against a stand-in for the Hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants

import diffpolicy
from diffpolicy import UserError
from diffpolicy.policy.io.model_card import add_result
from diffpolicy.policy.io.storage import find_policy, save_policy
from tests.helpers import random_obs
from tests.policies import tiny_policy

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.reply()

    def do_GET(self):
        if content := self.reply():
            self.server.downloaded.append(self.path.rpartition("/")[2])
            self.wfile.write(content)
            self.server.after_download()

    def reply(self):
        repo, _, rest = self.path.partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.server.refs.get(revision, revision)
        folder, content = self.server.root / commit, b""
        if repo != "/lab/arm":
            headers = {"X-Error-Code": "RepoNotFound"}
        elif not folder.is_dir():
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif not (folder / name).is_file():
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            content = (folder / name).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        self.send_response(200 if content else 404)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """lab/arm, whose main has a policy of 2 action columns. Another commit has one of 3, in a checkpoint."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.downloaded, server.after_download = tmp_path / "hub", [], lambda: None
    server.refs = {"main": FIRST, "v2": SECOND, "refs/pr/1": SECOND, "lab/next": SECOND}
    save_policy(tiny_policy(), server.root / FIRST)
    save_policy(tiny_policy(action_dim=3), server.root / SECOND / "step 5" / "policy")
    endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def loopback_only(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": 10,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_policys_files_are_fetched_and_only_once(hub):
    policy = tiny_policy()
    obs = random_obs(policy, 2, 2)
    for address in ("hf://lab/arm", "hf://lab/arm/", Path("hf://lab/arm"), f"hf://lab/arm@{FIRST}"):
        assert np.array_equal(diffpolicy.load(address, "cpu").predict(obs, seed=0), policy.predict(obs, seed=0))
    assert hub.downloaded == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("tail", ["v2/step 5/policy", "v2/step 5", "refs/pr/1/step 5", "lab%2Fnext/step 5"])
def test_a_revision_and_a_folder(hub, tail):
    assert diffpolicy.load(f"hf://lab/arm@{tail}").spec.action_dim == 3


def test_a_push_during_the_download_does_not_mix_commits(hub):
    hub.after_download = lambda: hub.refs.update(main=SECOND)
    assert diffpolicy.load("hf://lab/arm").spec.action_dim == 2


def test_the_cache_serves_when_the_hub_is_gone(hub, monkeypatch):
    diffpolicy.load("hf://lab/arm")
    hub.shutdown()
    hub.server_close()
    assert diffpolicy.load("hf://lab/arm").spec.action_dim == 2
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    with pytest.raises(UserError, match="cannot be reached"):
        diffpolicy.load("hf://lab/arm@v2")


@pytest.mark.parametrize(
    ("address", "named"),
    [
        ("hf://arm", "not a Hub address"),
        ("hf://lab/arm/../other", "not a Hub address"),
        ("hf://lab/a rm", "not a Hub address"),
        ("hf://lab/leg", "no model lab/leg"),
        ("hf://lab/arm@v3", "no branch, tag or commit 'v3'"),
        ("hf://lab/arm@v2", "has no config.json"),
    ],
)
def test_a_wrong_address_is_explained(hub, address, named):
    with pytest.raises(UserError, match=named):
        diffpolicy.load(address)


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, refused):
    (hub.root / FIRST / "config.json").write_text(json.dumps({"type": "diffusion"}))
    assert "diffpolicy import" in refused("eval", "checkpoint=hf://lab/arm")
    assert hub.downloaded == ["config.json"]


def test_missing_weights_are_named(hub):
    (hub.root / FIRST / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        diffpolicy.load("hf://lab/arm")


def test_results_are_not_written_into_the_cache(hub):
    folder = find_policy("hf://lab/arm")
    add_result(folder, tiny_policy(), {"seeds": 1}, {"score": 1})
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]

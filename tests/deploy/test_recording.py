"""A recording outlasts its server, a failed one is heard of, and strangers are kept out."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.data.io import recorder as recorder_module
from diffpolicy.data.io.recorder import Recorder, Recording
from diffpolicy.deploy.server import Server
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.policy.metadata import names_by_key
from diffpolicy_client import Client
from tests.data.reading import whole
from tests.deploy.arm import observations
from tests.helpers import make_policy
from tests.serving import serving

STEPS = observations(seed=9, steps=150)


def settle(recorder):
    recorder._writer.submit(int).result()


@pytest.fixture
def full_disk(monkeypatch):
    def write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(recorder_module, "_write", write)


@pytest.fixture
def recorder(seeing):
    return Recorder(Path("trials"), seeing.fps, names_by_key(seeing.spec))


@pytest.mark.parametrize("is_agent", [True, False])
def test_what_a_kill_would_leave_lacks_only_the_last_seconds(seeing, recorder, is_agent):
    with serving(seeing, session_options={"recorder": recorder}) as address, Client(address) as client:
        act = client.agent().act if is_agent else lambda now: client.infer(now)["actions"][0]
        sent = [act(now) for now in STEPS[: 150 if is_agent else 70]]
        settle(recorder)
        shutil.copytree("trials", "killed")
    recorder.close()
    killed, closed = (whole(open_source(folder), "action", 0) for folder in ("killed", "trials"))
    assert len(sent) - 3 * seeing.fps <= len(killed) <= len(closed) and len(killed)
    np.testing.assert_array_equal(killed, sent[: len(killed)])
    np.testing.assert_array_equal(closed, sent[: len(closed)])
    assert [path.name for path in Path("trials/episodes").iterdir()] == ["episode_000000.npz"]


def test_parts_join_whatever_their_marks_and_sentences_and_a_later_server_adds_to_a_killed_one():
    steps = [{"action": np.float32([n, 1]), "task": "a" * (1 + n // 10)} for n in range(30)]
    for ends in (False, True):
        recorder = Recorder(Path("trials"), 2, {})
        recording = Recording(recorder)
        for step in steps:
            recording.extend([dict(step)])
        recording.mark({"success": True})
        if ends:
            recording.end()
        recorder.close()
    source = open_source("trials")
    assert source.episode_lengths == [28, 30]
    assert whole(source, "task", 1).tolist() == [step["task"] for step in steps]
    assert np.flatnonzero(whole(source, "success", 1)).tolist() == [29]


def test_a_slow_client_is_written_by_the_clock(monkeypatch):
    recorder, now = Recorder(Path("trials"), 30, {}), [0]
    monkeypatch.setattr(recorder_module, "monotonic", lambda: now[0])
    recording = Recording(recorder)
    for now[0] in range(4):
        recording.extend([{"action": np.ones(2)}])
    recorder.close()
    assert open_source("trials").episode_lengths == [3]


def test_a_recording_stays_where_it_began_when_the_working_folder_changes(tmp_path, monkeypatch):
    recorder = Recorder(Path("trials"), 30, {})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    recorder.add([{"action": np.ones(2)}] * 3)
    recorder.close()
    assert open_source(tmp_path / "trials").episode_lengths == [3]
    assert not any(Path().iterdir())


def test_a_full_disk_reaches_both_kinds_of_client_and_stops_neither(seeing, recorder, full_disk):
    options = {"recorder": recorder, "strict": True}
    with serving(seeing, session_options=options) as address, Client(address) as client, Client(address) as plain:
        agent = client.agent()
        agent.act(STEPS[0])
        assert not agent.alerts
        agent.end_episode()
        settle(recorder)
        for now in STEPS[:2]:
            agent.act(now)
        (alert,) = agent.alerts
        assert alert.kind == "recording" and "No space left" in alert.message
        assert plain.infer(STEPS[0])["diffpolicy/alerts"] == [alert._asdict()]


def test_serve_fails_once_it_has_lost_an_episode(seeing, full_disk, refused, monkeypatch):
    def run(server, *arguments):
        session = server._new_session()
        session.infer(STEPS[0])
        session.end_episode()
        raise KeyboardInterrupt

    save_policy(seeing, Path("policy"))
    monkeypatch.setattr(Server, "run", run)
    assert "No space left" in refused("serve", "policy", "--record", "trials")


def test_and_so_does_an_evaluation(pusht, full_disk):
    save_policy(make_policy(pusht, "task=pusht_state", "process=flow"), Path("policy"))
    with pytest.raises(diffpolicy.UserError, match="No space left"):
        diffpolicy.evaluate("policy", {"eval.episodes": 1, "eval.videos": 0, "env.max_steps": 2, "eval.record": "out"})


@pytest.mark.parametrize(
    ("options", "has_key"),
    [
        (["--host", "0.0.0.0"], True),
        (["--host", "::"], True),
        (["--host", "robot-pc"], True),
        (["--host", "0.0.0.0", "--no-api-key"], False),
        ([], False),
    ],
)
def test_a_server_for_other_machines_makes_a_key_and_prints_it(seeing, options, has_key, monkeypatch, capsys):
    """Nothing listens: the server is only built."""
    servers = []
    save_policy(seeing, Path("policy"))
    monkeypatch.delenv("DIFFPOLICY_API_KEY", raising=False)
    monkeypatch.setattr(Server, "run", lambda server, *arguments: servers.append(server))
    assert main(["serve", "policy", *options]) == 0
    keys = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("Key")]
    assert [len(key) for key in keys] == [32] * has_key
    assert servers[0]._authorization == (f"Api-Key {keys[0]}".encode() if has_key else None)

import copy
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import closing

import msgpack
import numpy as np
import pytest
import torch
from websockets.sync.client import connect

from diffpolicy.data.formats import open_source
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import save_policy
from diffpolicy_client import Client, Limits, ServerError
from diffpolicy_client.wire import pack, unpack
from tests.helpers import ROOT, make_policy, random_obs
from tests.policies import observations
from tests.serving import serving

same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def policy(robot):
    return make_policy(robot, "policy.n_obs_steps=2", "policy.n_action_steps=8")


@pytest.fixture(scope="module")
def address(policy):
    with serving(policy, seed=7) as address:
        yield address


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client


@pytest.fixture(scope="module")
def frames(policy):
    """`frames(0)` is one moment of a video, and `frames([0, 1])` a history."""
    video = random_obs(policy, 3)
    return lambda steps: {key: values[steps] for key, values in video.items()}


def predicted(policy, histories, seed):
    """The chunks for one history after another, from one stream of noise."""
    generator = torch.Generator().manual_seed(seed)
    return [
        policy.predict({key: [value] for key, value in history.items()}, noise=policy.draw_noise([generator]).numpy())[
            0
        ]
        for history in histories
    ]


def health(address):
    with closing(http.client.HTTPConnection(address.removeprefix("ws://"), timeout=30)) as connection:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        return response.status, response.read()


def test_single_frames_make_a_history_that_a_reset_clears(policy, client, frames):
    expected = predicted(policy, map(frames, [[0, 0], [0, 1], [1, 2]]), seed=7)
    for _ in range(2):
        same([client.infer(frames(step))["actions"] for step in range(3)], expected)
        client.reset()
    same(client.infer(frames(0) | {"diffpolicy/reset": True})["actions"], expected[0])


def test_a_whole_history_gives_what_predict_gives(policy, client, frames):
    client.infer(frames(0))
    client.reset(seed=3)
    reply = client.infer(frames([1, 2]) | {"unused": {"nested": np.zeros(3)}, "prompt": "ignored"})
    np.testing.assert_array_equal(reply["actions"], policy.predict(frames(np.array([[1, 2]])), seed=3)[0], strict=True)


def test_a_single_frame_can_stand_for_the_whole_history(policy, frames):
    with serving(policy, history="repeat") as address, Client(address) as client:
        replies = [client.infer(frames(step))["actions"] for step in range(2)]
        replies.append(client.infer(frames([1, 2]))["actions"])
    same(replies, predicted(policy, map(frames, [[0, 0], [1, 1], [1, 2]]), seed=0))


def test_the_server_speaks_first_and_replies_as_openpis_does(address, frames):
    with connect(address, proxy=None) as raw:
        metadata, replies = msgpack.unpackb(raw.recv()), []
        for step in range(2):
            raw.send(pack(frames(step)))
            replies.append(msgpack.unpackb(raw.recv()))
    assert metadata["observations"] == {
        "wrist.rgb": {"kind": "image", "shape": [16, 20, 3], "dtype": "uint8"},
        "joints": {"kind": "vector", "shape": [4], "dtype": "float32"},
    }
    assert "one observation per chunk" in metadata["history"]
    assert [list(reply) for reply in replies] == [["actions", "diffpolicy/alerts", "server_timing"]] * 2
    assert [list(reply["server_timing"]) for reply in replies] == [["infer_ms"], ["infer_ms", "prev_total_ms"]]
    assert (replies[0]["actions"][b"dtype"], replies[0]["actions"][b"shape"]) == ("<f4", [8, 3])
    assert health(address) == (200, b"OK\n")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("joints", None),
        ("joints", np.zeros(5)),
        ("joints", np.zeros((2, 4))),
        ("joints", np.zeros((1, 2, 4))),
        ("joints", [0, 1, 2, np.nan]),
        ("joints", [0, 1, [2, 3]]),
        ("joints", ["1", "2", "3", "4"]),
        ("joints", {"a": 1}),
        ("wrist.rgb", np.zeros((16, 20, 3))),
        ("wrist.rgb", np.zeros((3, 20, 16), np.uint8)),
        ("diffpolicy/rest", True),
        ("diffpolicy/reset", np.ones(2)),
        ("diffpolicy/seed", -1),
        ("diffpolicy/steps", 16),
        ("diffpolicy/steps", 1.5),
        ("diffpolicy/committed", np.zeros((16, 3))),
        ("diffpolicy/committed", np.zeros((4, 2))),
        ("diffpolicy/latency", 1),
        ("diffpolicy/last_action", [0, 0, 1e300]),
    ],
)
def test_a_malformed_request_is_refused_by_its_key_and_changes_nothing(policy, client, frames, key, value):
    request = frames(2) | {"diffpolicy/reset": True, key: value}
    client.infer(frames(0))
    with pytest.raises(ServerError, match=re.escape(key)) as refusal:
        client.infer({name: given for name, given in request.items() if given is not None})
    assert "\n" not in str(refusal.value)
    same(client.infer(frames(1))["actions"], predicted(policy, map(frames, [[0, 0], [0, 1]]), seed=7)[1])


def test_what_is_no_request_at_all_is_refused_in_a_line(address, frames):
    with connect(address, proxy=None) as raw:
        raw.recv()
        for message in ["text", b"", b"\xc1", pack(frames(0))[:-1], msgpack.packb([1]), b"\x81\xa1a" * 5000]:
            raw.send(message)
            assert re.fullmatch(r".* map\b.*", raw.recv())
        raw.send(pack(frames(0)))
        assert "actions" in unpack(raw.recv())


def test_a_non_finite_action_is_never_sent_even_within_bounds(policy, frames):
    broken = copy.deepcopy(policy)
    broken.action_normalizer.center[..., 0] = torch.inf
    refusal = pytest.raises(ServerError, match="non-finite")
    with serving(broken, limits=Limits(-1, 1)) as address, Client(address) as client, refusal:
        client.infer(frames(0))


def test_limits_hold_within_and_across_replies(policy, frames):
    with serving(policy, limits=Limits(-0.5, [0.5, 0.5, 0.1], 0.05)) as address, Client(address) as client:
        actions = np.concatenate([client.infer(frames(step))["actions"] for step in range(3)])
        moved = client.infer(frames(0) | {"diffpolicy/last_action": [0.4, -0.4, 0]})["actions"]
        agent = client.real_time_agent(latency=3, join="plain")
        agent.reset(last_action=[0, 0, 0])
        driven = [[0, 0, 0], *(agent.act(frames(step % 3)) for step in range(30))]
    for sequence in (actions, [[0.4, -0.4, 0], *moved], driven):
        assert np.abs(np.diff(sequence, axis=0)).max() == pytest.approx(0.05, abs=1e-6)
        assert np.min(sequence) >= -0.5 and (np.max(sequence, axis=0) <= np.add([0.5, 0.5, 0.1], 1e-6)).all()


def test_the_api_key_guards_all_but_the_health_check(policy, frames, monkeypatch):
    monkeypatch.delenv("DIFFPOLICY_API_KEY", raising=False)
    with serving(policy, api_key="sesame") as address:
        for wrong in (None, "sesam", "sésame"):
            with pytest.raises(ConnectionError, match="API key is missing or wrong"):
                Client(address, wrong)
        assert health(address)[0] == 200
        monkeypatch.setenv("DIFFPOLICY_API_KEY", "sesame")
        with Client(address) as client:
            assert "sesame" not in str(client.metadata)
            assert client.infer(frames(0))["actions"].shape == (8, 3)


def test_connections_and_messages_are_limited_without_harm_to_others(policy, frames):
    with serving(policy, max_connections=2, max_message_bytes=10_000) as address, Client(address) as bystander:
        with Client(address) as greedy:
            with pytest.raises(ConnectionError, match="--max-connections"):
                Client(address)
            assert health(address)[0] == 200
            with pytest.raises(ConnectionError, match="too big"):
                greedy.infer(frames(0) | {"large": np.zeros(2000)})
        first = bystander.infer(frames(0))["actions"]
        with Client(address) as successor:
            same(successor.infer(frames(0))["actions"], first)


def test_a_stuck_policy_times_the_client_out_while_the_server_stays_healthy(policy, frames, monkeypatch):
    released = threading.Event()
    with serving(policy) as address, Client(address) as client:
        monkeypatch.setattr(policy, "plan", lambda *_, **__: released.wait(60) and np.zeros((1, 8, 3)))
        client._timeout = 0.05
        with pytest.raises(ConnectionError, match="no reply"):
            client.infer(frames(0))
        assert health(address)[0] == 200
        released.set()
        with pytest.raises(ConnectionError, match="closed"):  # rather than take the late reply for its own
            client.infer(frames(1))


def test_a_bug_keeps_its_traceback_on_the_server(policy, address, client, frames, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ServerError, match=r"^The server failed[^\n]*$"):
        patch.setattr(policy, "plan", lambda *_, **__: 1 / 0)
        client.infer(frames(0))
    assert "ZeroDivisionError" in capsys.readouterr().err
    with Client(address) as other:
        assert "actions" in other.infer(frames(0))


def test_depth_clouds_and_a_prompt_reach_the_policy(policy):
    known = {text: b64encode(np.full(4, n, "<f4").tobytes()).decode() for n, text in enumerate(["left", "right"])}
    more = {
        "cameras": {"depth": (16, 20, 1)},
        "depth_ranges": {"depth": (0, 2)},
        "vectors": {"joints": (4,)},
        "clouds": {"points": (30, 3)},
        "texts": {"task": {"size": 4, "known": known}},
    }
    policy, random = (
        Policy(policy.spec.replace(observations=observations(**more), scenes={}, objectives={})).eval(),
        np.random.default_rng(0),
    )
    moment = {"depth": random.random((16, 20)), "points": random.random((30, 3)), "joints": np.zeros(4)}
    history = {key: np.stack([values] * 2) for key, values in moment.items()}
    left, right = (policy.agent(0).act(moment | {"task": text}) for text in known)
    assert not np.array_equal(left, right)
    with serving(policy) as address, Client(address) as client:
        assert client.metadata["observations"]["task"]["sentences"] == ["left", "right"]
        same(client.infer(moment | {"prompt": "right"})["actions"][0], right)
        same(client.infer(history | {"task": "left", "prompt": "right", "diffpolicy/reset": True})["actions"][0], left)
        same(client.agent().act(moment | {"prompt": "right"}), right)
        with pytest.raises(ServerError, match="'task' must be one string"):
            client.infer(moment | {"task": 3})


@pytest.mark.parametrize("options", [["task=pusht_state", "recipe=best"], ["task=pusht_image", "encoder=small_cnn"]])
def test_the_clients_agent_drives_push_t_as_the_local_one_does(pusht, options):
    policy, env = make_policy(pusht, *options, "process.noise_scale=1"), PushT()
    with serving(policy) as address, Client(address) as client:
        agents = client.agent(seed=5), policy.agent(seed=5)
        for seed in (200_000, 200_001):
            env.reset(seed)
            for _ in range(20):
                remote, local = (agent.act(env.observe(env.obs_shapes)) for agent in agents)
                same(remote, local)
                env.step(remote)
            for agent in agents:
                agent.reset()


def test_eight_unruly_clients_get_only_right_replies(policy, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.soak import soak

    with serving(policy, max_message_bytes=50_000, max_connections=64) as address:
        counts = soak(address, policy, rounds=range(30), pause=0)
    assert counts.pop("wrong", 0) == 0
    assert set(counts) == {"right", "refused", "oversized", "dropped"}


def test_the_command_serves_the_example_loop_which_needs_no_torch(pusht, tmp_path):
    save_policy(make_policy(pusht, "task=pusht_state", "process=flow"), tmp_path / "policy")
    main = "import sys; from diffpolicy.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", main, "serve", "policy", "--port", "0", "--low", "-inf", "100", "--high", "100"]
    command += ["--record", "trials"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "client"])), "DIFFPOLICY_API_KEY": "k"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Serving"))
            assert address.startswith("ws://127.0.0.1:")
            socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))).close()
            example = "import sys; sys.modules.update(torch=None, diffpolicy=None); import control_loop as c; "
            loop = [sys.executable, "-c", f"{example}c.HERTZ = 100; c.main({address!r}, 20)"]
            output = subprocess.run(loop, capture_output=True, text=True, env=env, timeout=120, check=True).stdout
            assert len(re.findall(r"move to \[.* 100\. *\]", output)) == 20
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stdout.read()
    assert server.returncode == 0
    assert open_source("trials").episode_lengths == [20]


def test_bad_options_are_refused(policy, address, refused, tmp_path):
    save_policy(policy, tmp_path / "policy")
    for options, cause in [
        (["--port", address.rpartition(":")[2]], "another --port"),
        (["--port", 70_000], "--port"),
        (["--api-key", ""], "API key"),
        (["--max-connections", 0], "--max-connections"),
        (["--max-message-mb", "nan"], "--max-message-mb"),
        (["--low", 1, 2], "low has 2 numbers"),
        (["--low", 1, "--high", "-1e-3"], "No action lies between"),
        (["--high", "nan"], "No action lies between"),
        (["--max-step", 0], "max_step"),
    ]:
        assert cause in refused("serve", "policy", "--port", 0, *options)

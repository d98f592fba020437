import itertools

import numpy as np
import pytest

import diffpolicy
from diffpolicy import UserError
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.session import Session
from diffpolicy.policy.io.storage import save_policy
from diffpolicy_client import Client, ServerError, alerts
from tests.deploy.arm import observations, policy_for
from tests.serving import serving

TOP, SIDE, SECOND = "images.top", "images.side", 30
HISTORY = ["policy.n_obs_steps=2"]
EPISODE = observations(seed=99)
FAULTS = {
    "degrees": (lambda now, first: {"state": now["state"] * 57.3}, "units", "state", "units"),
    "radians": (lambda now, first: {"state": now["state"] / 57.3}, "units", "state", "units"),
    "millimetres": (lambda now, first: {"state": now["state"] * 1000}, "units", "state", "wrist.pos"),
    "black": (lambda now, first: {TOP: 0 * now[TOP]}, "blank", TOP, "black"),
    "frozen": (lambda now, first: {SIDE: first[SIDE]}, "frozen", SIDE, "same frame"),
    "bgr": (lambda now, first: {TOP: now[TOP][..., ::-1]}, "scene", TOP, "BGR"),
    "swapped": (lambda now, first: {TOP: now[SIDE], SIDE: now[TOP]}, "scene", TOP, "swapped?"),
    "moved": (lambda now, first: {SIDE: np.roll(now[SIDE], 3, axis=1)}, "scene", SIDE, "moved"),
    "stalled": (lambda now, first: first, "stalled", "state", "stalled"),
}


def alerts_by_step(agent, steps):
    return [(agent.act(observation), agent.alerts)[1] for observation in steps]


def with_fault(name):
    return EPISODE[:10] + [now | FAULTS[name][0](now, EPISODE[10]) for now in EPISODE[10 : 10 + SECOND]]


def test_unseen_episodes_raise_nothing_in_another_light_either(seeing, tmp_path):
    save_policy(seeing, tmp_path / "policy")
    agent = diffpolicy.load(tmp_path / "policy").agent()
    for seed in range(100, 103):
        agent.reset()
        assert not any(alerts_by_step(agent, observations(seed)))
    agent.reset()
    assert not any(alerts_by_step(agent, [now | {TOP: now[TOP] // 2} for now in EPISODE]))
    assert any(alerts_by_step(agent, with_fault("moved")))


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_within_a_second_and_logged_once_by_every_agent(seeing, fault, caplog):
    _, kind, key, word = FAULTS[fault]
    local = alerts_by_step(seeing.agent(), with_fault(fault))
    assert not any(local[:10])
    assert any((alert.kind, alert.key) == (kind, key) and word in alert.message for alert in local[-1])
    assert sum(f"'{key}'" in message and word in message for message in caplog.messages) == 1
    assert alerts_by_step(RealTimeAgent(seeing, latency=2), with_fault(fault)) == local


def test_an_alert_ends_with_its_cause(seeing):
    assert [bool(each) for each in alerts_by_step(seeing.agent(), with_fault("black")[9:11] + EPISODE[11:12])] == [
        0,
        1,
        0,
    ]


def test_a_reply_carries_the_alerts_and_the_server_says_each_once(seeing, capsys):
    with serving(seeing) as address, Client(address) as client:
        replies = [client.infer(observation)["diffpolicy/alerts"] for observation in with_fault("black")[9:12]]
        remote = alerts_by_step(client.agent(), with_fault("frozen"))
    assert remote == alerts_by_step(seeing.agent(), with_fault("frozen"))
    assert replies[0] == []
    assert [(alert["kind"], alert["key"]) for alert in replies[2]] == [("blank", TOP)]
    assert capsys.readouterr().out.count(replies[2][0]["message"]) == 1


def test_strict_turns_alerts_into_refusals(seeing):
    sound, black = with_fault("black")[9:11]
    for agent in (seeing.agent(strict=True), RealTimeAgent(seeing, strict=True)):
        agent.act(sound)
        with pytest.raises(UserError, match=f"'{TOP}' is black"):
            agent.act(black)
    with serving(seeing, session_options={"strict": True}) as address, Client(address) as client:
        with pytest.raises(ServerError, match="is black"):
            client.infer(black)
        with pytest.raises(ValueError, match="is black"):
            client.agent().act(black)


@pytest.mark.parametrize(("hertz", "is_wrong"), [(10, True), (27, False), (60, True), (5000, False)])
def test_a_real_time_agent_notices_a_wrong_rate(arm, monkeypatch, hertz, is_wrong):
    agent = RealTimeAgent(policy_for(arm))
    monkeypatch.setattr(alerts, "monotonic", itertools.count(step=1 / hertz).__next__)
    messages = [alert.message for alert in alerts_by_step(agent, EPISODE[:12])[-1]]
    assert messages == [f"The policy is called at {hertz} Hz. Run it at 30 Hz."] * is_wrong


@pytest.mark.parametrize(
    ("overrides", "stride", "is_noticed"),
    [(HISTORY, 8, True), (HISTORY, 1, False), ([*HISTORY, "policy.encoded_steps=1"], 8, False)],
)
def test_the_server_notices_one_observation_a_chunk_where_that_matters(arm, overrides, stride, is_noticed):
    session = Session(policy_for(arm, *overrides), 0)
    # openpi's clients start the next episode without a reset.
    replies = [session.infer(observation) for observation in EPISODE[:40:stride] * 2]
    kinds = {alert["kind"] for reply in replies for alert in reply["diffpolicy/alerts"]}
    assert kinds == ({"history"} if is_noticed else set())

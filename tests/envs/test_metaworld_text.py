import json
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.envs.metaworld.demos import scripted_action
from diffpolicy.envs.metaworld.many import SENTENCES_AND_GOALS, MetaWorldText
from diffpolicy.evaluation.rollout import roll_out
from tests.helpers import TINY

pytest.importorskip("metaworld")


def told(env, seed):
    env.reset(seed)
    return str(env.observe(["task"])["task"])


def test_nothing_but_the_sentence_tells_the_tasks_apart():
    def states(env, seed):
        env.reset(seed)
        for action in np.random.default_rng(0).uniform(-1, 1, (5, 4)):
            yield env.observe(["state"])["state"]
            env.step(action)

    first, *others = ([list(states(env, seed)) for seed in range(4)] for env in map(MetaWorldText, SENTENCES_AND_GOALS))
    np.testing.assert_allclose(others, [first, first], rtol=0, atol=1e-12)
    assert len(np.unique(first, axis=0)) == 4


def test_seeds_take_the_tasks_in_turn_and_a_wrong_sentence_is_either_other():
    right, wrong = MetaWorldText(), MetaWorldText(wrong_sentence=True)
    sentences = [sentence for sentence, _ in SENTENCES_AND_GOALS.values()]
    assert [told(right, seed) for seed in range(6)] == sentences * 2
    assert {told(wrong, seed) for seed in range(0, 30, 3)} == set(sentences[1:])


@pytest.mark.parametrize("task", SENTENCES_AND_GOALS)
def test_only_a_tasks_own_expert_succeeds_at_it(task):
    env = MetaWorldText(task, max_steps=90)
    for doing, (_, goal) in SENTENCES_AND_GOALS.items():
        env.reset(0)
        while not (outcome := env.step(scripted_action(doing, np.r_[env.full_state[:-3], goal]))).done:
            pass
        assert outcome.success == (doing == task)


def test_the_task_trains_and_rollouts_give_the_policy_their_sentence(monkeypatch):
    def embed(model, sentences):
        return np.array([[len(sentence) / 10, sentence.count("e")] for sentence in sentences])

    monkeypatch.setattr("diffpolicy.modalities.text._embed", embed)
    assert main(["train", "task=metaworld_text", "data.demos=3", "data.val_fraction=0", "run_dir=run", *TINY]) == 0
    source = open_source("data")
    assert [source.read("task", e, 0, 1)[0] for e in range(3)] == [
        sentence for sentence, _ in SENTENCES_AND_GOALS.values()
    ]

    short = ["eval.episodes=3", "eval.videos=0", "env.max_steps=2", "env.wrong_sentence=true"]
    assert main(["eval", "checkpoint=run", *short, "output_dir=scores"]) == 0
    settings = json.loads(Path("scores/results.json").read_text())["env"]
    policy, env = diffpolicy.load("run", "cpu"), MetaWorldText(wrong_sentence=True)
    (episode,) = roll_out(policy, settings, [4], n_envs=1)
    env.reset(4)
    np.testing.assert_allclose(episode.actions[0], policy.agent(4).act(env.observe(["state", "task"])), atol=1e-6)

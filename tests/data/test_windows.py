import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy import UserError
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.selection import choose_action_keys, choose_obs_keys
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.split import choose_episodes, hold_out, subsample
from diffpolicy.data.views import AliasedSource
from tests.core.strategies import seeded
from tests.data.reading import windows_of

MORE_BOOKKEEPING = ["is_terminal", "is_last", "episode_id", "step", "timestamp_ns"]


class Source(EpisodeSource):
    """Arrays in memory, which counts the frames read."""

    path = "memory"

    def __init__(self, lengths, **arrays):
        self.episode_lengths, self.arrays = lengths, {"action": np.arange(sum(lengths))} | arrays
        self.keys = {key: KeyInfo(values.shape[1:], values.dtype) for key, values in self.arrays.items()}
        self.frames_read = dict.fromkeys(self.keys, 0)

    def read(self, key, episode, start, stop):
        self.frames_read[key] += stop - start
        return self.arrays[key][sum(self.episode_lengths[:episode]) :][start:stop]


def split_episodes(count, chosen, val_fraction, max_train_episodes):
    training, validation = hold_out(choose_episodes(range(count), chosen), val_fraction)
    return subsample(training, max_train_episodes), validation


def test_windows_at_episode_edges():
    windows = windows_of(Source([5, 7]), horizon=4, history_steps=2, pad_after=2)
    batch = windows.batch(torch.arange(len(windows)))
    assert len(windows) == 12
    assert batch.actions[[0, 4, 5], :, 0].tolist() == [[0, 0, 1, 2], [3, 4, 4, 4], [5, 5, 6, 7]]
    assert batch.action_mask[[0, 4]].tolist() == [[False, True, True, True], [True, True, False, False]]


def test_a_stride_spaces_the_history_and_the_actions():
    batch = windows_of(Source([5, 9]), horizon=4, history_steps=2, stride=3).batch(torch.tensor([6, 10]))
    assert batch.vectors["action"].tolist() == [[5, 6], [7, 10]]
    assert batch.actions[..., 0].tolist() == [[5, 6, 9, 12], [7, 10, 13, 13]]
    assert batch.action_mask.tolist() == [[False, True, True, True], [True, True, True, False]]


@seeded(40)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 4), st.integers(0, 6))
def test_every_frame_is_the_newest_once_and_no_window_mixes_episodes(lengths, n_obs_steps, further):
    windows = windows_of(Source(lengths), horizon=n_obs_steps + further, history_steps=n_obs_steps)
    batch = windows.batch(torch.arange(len(windows)))
    episode_of = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    assert batch.vectors["action"][:, -1].tolist() == list(range(sum(lengths)))
    assert (episode_of[batch.actions[..., 0].long()] == episode_of[:, None]).all()
    assert batch.final_obs["action"][:, 0].tolist() == (np.cumsum(lengths) - 1)[episode_of.numpy()].tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_bad_number_is_named(bad):
    actions = np.zeros((15, 2))
    actions[13, 1] = bad
    with pytest.raises(UserError, match=r"'action' .* episode 2, frame 3"):
        windows_of(Source([5, 5, 5], action=actions), horizon=4, history_steps=2)


def test_a_sample_reads_only_the_frames_it_shows():
    frames = np.zeros((40, 8, 8, 3), np.uint8)
    source = Source([40], left=frames, right=frames)
    windows = windows_of(source, horizon=16, history_steps=2, cameras=["left", "right"])
    assert source.frames_read["left"] + source.frames_read["right"] == 0
    windows.batch(torch.tensor([10]))
    assert source.frames_read["left"] + source.frames_read["right"] == 4
    assert len(windows.batch(torch.tensor([5, 10, 20]), rows=slice(1, 2)).frames["left"]) == 3
    assert source.frames_read["left"] + source.frames_read["right"] == 8  # other processes read the other rows


@seeded(40)
@given(st.integers(1, 60), st.floats(0, 0.99))
def test_the_split_shares_out_every_episode_and_leaves_some_to_train_on(count, fraction):
    training, validation = split_episodes(count, None, fraction, None)
    assert sorted(training + validation) == list(range(count))
    assert training
    assert bool(validation) == (fraction > 0 and count > 1)


def test_choosing_episodes():
    assert split_episodes(9, [7, 2], 0, None) == ([2, 7], [])
    assert split_episodes(9, 3, 0, None) == ([0, 1, 2], [])
    assert [len(part) for part in split_episodes(206, None, 0.02, 90)] == [90, 4]
    with pytest.raises(UserError, match="episode 9"):
        split_episodes(9, [9], 0, None)


def test_detection_leaves_out_what_would_leak_and_says_why():
    noise = np.random.default_rng(0).random(6)
    arrays = dict.fromkeys(
        ["joints", "timestamp", "frame_index", "reward", "next_obs", "lifetime", *MORE_BOOKKEEPING], noise
    )
    source = Source([6], target=np.arange(6), cloud=np.zeros((6, 1024, 6)), **arrays)
    keys, skipped = choose_obs_keys(source, None, choose_action_keys(source, None))
    assert keys == ["cloud", "joints", "lifetime"]
    assert skipped.keys() == {"target", "timestamp", "frame_index", "reward", "next_obs", *MORE_BOOKKEEPING}
    assert skipped["target"] == "a copy of action"


def test_aliases_name_keys_and_columns():
    state = np.arange(10).reshape(2, 5)
    source = AliasedSource(Source([2], state=state), {"xy": "state[:, :2]", "all": "state", "image": "img"})
    assert source.read("xy", 0, 0, 2).tolist() == [[0, 1], [5, 6]]
    assert {key: info.shape for key, info in source.keys.items()} == {
        "action": (),
        "state": (5,),
        "xy": (2,),
        "all": (5,),
    }

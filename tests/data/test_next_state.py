from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from tests.data.reading import dataset, whole
from tests.data.writers import make_episodes, write_npz
from tests.faults.arm import arm, train

TAUGHT = [{"joints": each["state"], "grip": each["action"][:, 0], "camera": each["camera"]} for each in make_episodes()]


@pytest.mark.parametrize("stride", [1, 2])
def test_the_action_is_the_state_of_the_policys_next_step(stride):
    found = dataset(TAUGHT, action_from=["joints", "grip"], stride=stride, val_fraction=0)
    assert (found.action_keys, found.obs_keys) == (["action"], ["camera", "grip", "joints"])
    for number, episode in enumerate(TAUGHT):
        np.testing.assert_array_equal(
            whole(found.source, "action", number), np.c_[episode["joints"], episode["grip"]][stride::stride]
        )
        np.testing.assert_array_equal(whole(found.source, "camera", number), episode["camera"][:-stride:stride])


def test_a_success_in_the_last_frame_counts_and_a_single_frame_is_left_out():
    episodes = [each | {"success": np.arange(len(each["grip"])) == 6} for each in TAUGHT]
    single = {key: values[-1:] for key, values in episodes[0].items()}
    assert dataset([*episodes, single], action_from=["joints"], val_fraction=0).training == [0, 1]


@pytest.mark.parametrize(("key", "cause"), [("joint", "Did you mean 'joints'"), ("camera", "no vector")])
def test_a_wrong_key_is_refused(key, cause):
    with pytest.raises(UserError, match=cause):
        dataset(TAUGHT, action_from=[key])


def test_such_a_run_resumes_and_is_scored():
    train(
        write_npz(Path("d"), [{"state": each["state"]} for each in arm(3)]),
        "data.action_from=[state]",
        "train.stop_at=1",
    )
    assert main(["train", "resume=run"]) == 0
    assert diffpolicy.evaluate("run")["action_error"] > 0

from pathlib import Path

import pytest

from diffpolicy import UserError
from diffpolicy.config.settings import DataSettings
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.pusht import PushTExpert


def test_they_are_recorded_once_under_a_name_that_says_what_they_are(monkeypatch):
    data = DataSettings(demos=1, obs_keys=["image"])
    path = dataset_for(data, {"name": "pusht"})
    assert path == Path("data/pusht_scripted_v1_1_images.zarr")
    assert {key.name for key in path.glob("data/[a-z]*")} == {"action", "img", "keypoint", "state"}
    monkeypatch.setattr(PushTExpert, "act", None)
    assert dataset_for(data, {"name": "pusht"}) == path


@pytest.mark.parametrize("env", [None, {"name": "gymnasium", "id": "Pendulum-v1"}])
def test_a_simulator_without_an_expert_gets_no_others_demonstrations(env):
    assert dataset_for(DataSettings(path="anything.zarr"), env) == "anything.zarr"
    with pytest.raises(UserError, match=r"data\.path"):
        dataset_for(DataSettings(demos=1), env)
    assert not Path("data").exists()

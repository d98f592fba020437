from pathlib import Path

import pytest

from diffpolicy import UserError
from diffpolicy.envs.demos import built_in_demonstrations, check_demonstrations
from diffpolicy.envs.pusht import PushTExpert


def test_they_are_recorded_once_under_a_name_that_says_what_they_are(monkeypatch):
    path = built_in_demonstrations({"name": "pusht"}, 1, with_images=True)
    assert path == Path("data/pusht_scripted_v1_1_images.zarr")
    assert {key.name for key in path.glob("data/[a-z]*")} == {"action", "img", "keypoint", "state"}
    monkeypatch.setattr(PushTExpert, "act", None)
    assert built_in_demonstrations({"name": "pusht"}, 1, with_images=True) == path


@pytest.mark.parametrize("env", [None, {"name": "gymnasium", "id": "Pendulum-v1"}])
def test_a_simulator_without_an_expert_gets_no_others_demonstrations(env):
    check_demonstrations(env, "anything.zarr")
    with pytest.raises(UserError, match=r"data\.path"):
        built_in_demonstrations(env, 1, with_images=False)
    assert not Path("data").exists()

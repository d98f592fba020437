import numpy as np
import pytest

import diffpolicy
from tests.helpers import robot_data


def test_a_saved_policy_has_the_ranges_of_its_training_episodes_and_its_aliases(train):
    aliased = ["+data.aliases={arm:'joints[:1]+joints[2:]'}", "data.obs_keys=[arm]", "data.val_episodes=[2]"]
    spec, data = diffpolicy.load(train(*aliased)).spec, robot_data()
    assert spec.columns["arm"].low == data["joints"][:14, [0, 2, 3]].min(0).tolist()
    assert spec.action_columns.high == data["action"][:14].max(0).tolist()
    within_episodes = np.delete(np.diff(data["action"][:14], axis=0), 7, axis=0)
    assert spec.action_columns.max_step == pytest.approx(np.abs(within_episodes).max(0))
    assert list(map(str, spec.aliases["arm"])) == ["joints[0:1]", "joints[2:4]"]

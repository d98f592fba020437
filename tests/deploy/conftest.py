import pytest

from tests.deploy.arm import policy_for, record


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return record(tmp_path_factory.mktemp("arm") / "demos")


@pytest.fixture(scope="session")
def seeing(arm):
    """A policy of the arm's joints and both cameras."""
    return policy_for(arm, cameras=True)

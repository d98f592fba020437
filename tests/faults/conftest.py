import gc

import pytest


@pytest.fixture(autouse=True)
def _no_validation_while_training(monkeypatch):
    """It is a good part of a tiny run's time, and these tests read none of it."""
    monkeypatch.setattr("diffpolicy.training.validation.Validator.__call__", lambda *arguments: ({}, None))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()

import pytest
import torch

from tests.gpu.stand_in import StandIn
from tests.helpers import needs_cuda


@pytest.fixture
def stand_in(monkeypatch):
    """While it lasts, `cuda` is the stand-in."""
    if torch.backends.cuda.is_built():
        pytest.skip("the stand-in needs PyTorch's CPU build")
    with StandIn().install(monkeypatch) as device:
        yield device


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    """The stand-in, and then a real one with float32 as exact as the CPU's."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    else:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

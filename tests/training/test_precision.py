import pytest
import torch

from diffpolicy.core.fused.build import load_kernel
from tests.helpers import make_trainer


@pytest.mark.skipif(load_kernel() is None, reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("precision", "has_amx", "is_narrow"), [("auto", False, True), ("fp32", False, False), ("auto", True, False)]
)
def test_only_the_trained_copy_of_a_camera_encoder_multiplies_in_bfloat16(
    pusht, monkeypatch, precision, has_amx, is_narrow
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    trainer, frames = make_trainer(pusht, f"train.precision={precision}"), torch.rand(2, 2, 3, 96, 96)
    trained, saved = (each.encoder.by_key["img"] for each in (trainer.policy, trainer.ema.policy))
    assert torch.equal(trained(frames), saved(frames)) != is_narrow
    torch.testing.assert_close(trained(frames), saved(frames), rtol=0, atol=0.01)
    assert not saved.in_bfloat16
    assert torch.equal(trained.eval()(frames), saved(frames))

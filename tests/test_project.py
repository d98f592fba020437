"""The scripts stay in step with the code."""

import runpy
import shlex

import torch

from diffpolicy.cli.main import main
from tests.helpers import ROOT, make_policy


def test_every_row_of_the_results_script_is_a_valid_run():
    for row in runpy.run_path(str(ROOT / "scripts/results.py"))["ROWS"].values():
        assert main(["train", *shlex.split(row.overrides), "data.path=x", "--cfg"]) == 0
        assert main(["eval", *row.sampling.split(), "--cfg"]) == 0


def test_the_unet_equals_the_benchmarks_plain_one(robot, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.plain_unet import plain_twin

    policy = make_policy(robot, "denoiser.down_dims=[16,24,40]", "denoiser.kernel_size=5").requires_grad_()
    inputs = torch.randn(5, 16, 3), torch.randint(100, (5,)), torch.randn(5, policy.encoder.output_dim)
    results = []
    for unet in (policy.denoiser, plain_twin(policy)):
        output = unet(*inputs)
        output.square().mean().backward()
        results.append({"output": output} | {name: parameter.grad for name, parameter in unet.named_parameters()})
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)

import warnings

import pytest
import torch

from diffpolicy import UserError
from diffpolicy.policy.compiled import compile_training
from diffpolicy.registry import TRANSFORMS
from diffpolicy.training.metrics import read_metrics
from tests.helpers import assert_same_checkpoint, make_trainer, needs_cuda, needs_tracing
from tests.training.test_accumulation import Jitter
from tests.training.test_reference_losses import write_data

SMALL = ["train.steps=50", "optimizer.warmup_steps=8", "denoiser.down_dims=[16]", "data.val_fraction=0"]
STATE = ["data.obs_keys=[state]"]
NOISE = "+transforms.noise={name:state_noise,deviations:{state:[1,1,1,1,0]},increments:[[0,state,1,1.0]]}"
COLOURS = "+objectives.colours={name:colour_centroids,palettes:{img:[[0,0,0],[255,0,0],[200,200,200]]}}"
RUNS = {
    "transforms": ["task=pusht_state", "recipe=few_demos", "train.mask_padding=true", "process=flow"],
    "cameras": [
        *("data.obs_keys=[img,state,cloud]", "image.shift=2", "image.colour_jitter=0.2", "cloud.points=4", NOISE),
        *("encoder.channels=[4]", "encoder.strides=[2]", "image.backgrounds=0.5", COLOURS),
    ],
    "locator": ["task=pusht_image", "recipe=best", "locator.every=3", "locator.channels=[4]", "locator.strides=[4]"],
}
CAPTURED = RUNS | {"streamed": RUNS["cameras"], "frozen": ["data.obs_keys=[img,state]", "train.frozen_share=0.996"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("gpu") / "data.zarr")


def run(trainer, steps):
    return [trainer.train_step(trainer.load_batch(trainer.state.step)) for _ in range(steps)]


def waits_in(trainer, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(trainer, steps)
        finally:
            torch.cuda.set_sync_debug_mode(0)
    return [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing CUDA operation" in str(each.message)]


def assert_trains_as_on_the_cpu(data, *options, steps=6):
    on_gpu, on_cpu = (make_trainer(data, *SMALL, "train.log_every=1", *options, f"device={d}") for d in ("cuda", "cpu"))
    start = torch.nn.utils.parameters_to_vector(on_cpu.policy.parameters())
    assert run(on_gpu, steps) == pytest.approx(run(on_cpu, steps), rel=5e-3)
    ours, expected = (torch.nn.utils.parameters_to_vector(t.ema.policy.parameters()).cpu() for t in (on_gpu, on_cpu))
    assert (ours - expected).norm() < 0.05 * (expected - start).norm()
    return on_gpu


@pytest.mark.parametrize("name", RUNS)
def test_a_gpu_trains_as_the_cpu_does(gpu, data, name, capsys):
    trainer = assert_trains_as_on_the_cpu(data, *RUNS[name])
    assert "Warning" not in capsys.readouterr().out
    assert trainer.feed.route == "resident"
    assert len(waits := waits_in(trainer, 1)) == 1, waits  # for the loss, which is logged at every step


@needs_cuda
@needs_tracing
@pytest.mark.parametrize("name", CAPTURED)
def test_cuda_graphs_train_as_the_cpu_does(data, name, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("diffpolicy.training.feed.RESIDENT_SHARE", 0.25 * (name != "streamed"))
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    trainer = assert_trains_as_on_the_cpu(data, *CAPTURED[name], "train.steps=1000", steps=9)
    assert trainer.captures and not counters["graph_break"] and not counters["inductor"]["cudagraph_skips"]
    assert "without a CUDA graph" not in capsys.readouterr().out
    assert len(waits := waits_in(trainer, 1)) == 1, waits


@needs_tracing
@pytest.mark.parametrize(
    ("option", "captures"),
    [
        ("seed=0", True),
        ("train.steps=999", False),
        ("train.compile=false", False),
        ("train.accumulation=2", False),
        ("denoiser.down_dims=[1024]", False),
        ("device=cpu", False),
    ],
)
def test_a_long_run_of_a_small_policy_is_captured(gpu, data, option, captures):
    assert make_trainer(data, *SMALL, *STATE, "device=cuda", "train.steps=1000", option).captures == captures


@needs_tracing
def test_a_step_that_cannot_be_captured_trains_without_graphs(data, capsys):
    plain, trainer = (make_trainer(data, *SMALL, *STATE, "train.log_every=1") for _ in range(2))
    compile_training(trainer.policy, captures=True, fuses=False)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: 1 / 0):
        assert run(trainer, 3) == run(plain, 3)
    assert capsys.readouterr().out.count("without a CUDA graph") == 1


@pytest.mark.parametrize("route", ["resident", "streamed"])
def test_a_logging_interval_waits_once(gpu, data, route, monkeypatch):
    monkeypatch.setattr("diffpolicy.training.feed.RESIDENT_SHARE", 0.25 * (route == "resident"))
    options = [*SMALL, *RUNS["cameras"], "train.accumulation=2", "train.log_every=3"]
    on_gpu, on_cpu = (make_trainer(data, *options, f"device={device}") for device in ("cuda", "cpu"))
    assert (on_gpu.feed.route, bool(on_gpu.feed.workers)) == (route, route == "streamed")
    run(on_gpu, 3)
    assert len(waits := waits_in(on_gpu, 3)) == 1, waits
    run(on_cpu, 6)
    assert on_gpu.state.record == pytest.approx(on_cpu.state.record, rel=5e-3)


def test_streamed_frames_are_sent_as_bytes(stand_in, data):
    stand_in.free_bytes = 0
    trainer = make_trainer(data, *SMALL, *RUNS["cameras"], "device=cuda")
    stand_in.uploaded.clear()
    trainer.feed.to_device(batch := trainer.load_batch(0))
    assert stand_in.uploaded[torch.uint8] == batch.frames["img"].numel() > 4 * stand_in.uploaded[torch.float32]


@pytest.mark.parametrize("design", [["data.obs_keys=[joints]", "denoiser=mlp"], []], ids=["state", "camera"])
def test_a_run_resumes_exactly(gpu, train, design):
    options = ["device=cuda", *design, "train.steps=7", "data.val_fraction=0"]
    whole, parted = train(*options), train(*options, "train.stop_at=4", name="parted")
    train(*options, "resume=parted", name="parted")
    assert_same_checkpoint(whole, parted)
    assert [each["loss"] for each in read_metrics(whole)] == [each["loss"] for each in read_metrics(parted)]


def test_a_step_that_diverged_is_named_before_anything_is_saved(gpu, data):
    trainer = make_trainer(data, *SMALL, *STATE, "denoiser.kernel_size=1", "device=cuda")
    run(trainer, 4)
    trainer.policy.action_normalizer.center.fill_(torch.nan)
    run(trainer, 2)
    with pytest.raises(UserError, match="At step 5 the loss is nan"):
        trainer.state_dicts()


@pytest.mark.parametrize("options", [STATE, RUNS["cameras"]], ids=["state", "cameras"])
def test_a_plugin_that_needs_its_batch_on_the_cpu_gets_it_there(gpu, data, options, monkeypatch, capsys):
    monkeypatch.setitem(TRANSFORMS._factories, "jitter", Jitter)
    assert assert_trains_as_on_the_cpu(data, *options, "+transforms.own={name:jitter}").feed.route == "host"
    assert "transformed on the CPU" in capsys.readouterr().out

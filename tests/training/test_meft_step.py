"""Offloaded MEFT against the dense implementation, on the CPU and on the card."""

import pytest
import torch

from rwkv_peft.config.inference import SamplingSettings
from rwkv_peft.inference.decoder import decoding
from rwkv_peft.training.hardware import choose_hardware
from rwkv_peft.training.memory import plan_memory
from tests.accuracy import relative_rms
from tests.dense_meft import DenseMeft
from tests.methods.tuning import logits_of, nudge, read, tune
from tests.stepping import batch_of, make_stepper, random_batch, settings_for, snapshot
from tests.tiny import VERSIONS, random_tokens, save_tiny

MEFT = {"peft": "meft", "meft_neurons": 150, "meft_topk": 3, "adam_eps": 1e-4, "grad_clip": 0.04}
CARD = {"accelerator": "gpu"}


def train(base, steps, **flags):
    """The start, each step's loss and gradient norm, the end, and the stepper."""
    stepper, _ = make_stepper(base, **MEFT | flags)
    start = snapshot(stepper.trained())
    results = [stepper.step(batches, 1e-2, 0.1) for batches in steps]
    end = snapshot(stepper.trained())
    return start, [result.read()[:2] for result in results], end, stepper


def steps_of(length, count=4):
    return [[random_batch(2 * step + i, 2, length) for i in range(2)] for step in range(count)]


def assert_trains_like_dense(base, steps, **flags):
    start, outcomes, end, stepper = train(base, steps, **flags)
    flags = MEFT | flags
    dense = DenseMeft(read(base), start, flags["meft_topk"], flags.get("meft_experts"))
    expected = dense.train(steps, 1e-2, 0.1, flags["adam_eps"], flags["grad_clip"])
    assert max(norm for _, norm in expected) > flags["grad_clip"]
    torch.testing.assert_close(outcomes, expected, rtol=1e-4, atol=0)
    for name, tensor in dense.trained.items():
        assert relative_rms(end[name] - start[name], tensor - start[name]) < 1e-3, name
        assert torch.equal(end[name] == start[name], tensor == start[name]), name
    return start, end, stepper


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_trains_like_the_dense_implementation(tmp_path, version):
    start, end, _ = assert_trains_like_dense(save_tiny(tmp_path / "m.pth", version), steps_of(6))
    resting = (start["blocks.0.ffn.meft.key"] == end["blocks.0.ffn.meft.key"]).all(1)
    assert 0 < resting.sum() < len(resting)


@pytest.mark.parametrize(
    "flags",
    [
        {"meft_topk": 0},
        {"meft_experts": 2},
        {"meft_experts": 1, "meft_topk": 0},
        {"meft_layers": ("1",)},
        {"state_tune": True},
        {"recomputed": 2, "meft_experts": 2},
        {"long_context": True, "chunk_ctx": 4, "meft_layers": ("1",)},
    ],
    ids=str,
)
def test_every_option_trains_like_the_dense_implementation(tmp_path, flags):
    assert_trains_like_dense(save_tiny(tmp_path / "m.pth", "6"), steps_of(6), **flags)


@pytest.mark.parametrize("experts", [0, 2])
def test_a_token_depends_on_no_later_one_and_no_other_row(tmp_path, experts):
    base = save_tiny(tmp_path / "m.pth", "7")
    model = nudge(tune(base, peft="meft", meft_neurons=64, meft_topk=2, meft_experts=experts)).model
    tokens = random_tokens(3, 9)
    with torch.no_grad():
        together = model.logits(model(tokens)[0])
    torch.testing.assert_close(logits_of(model, tokens[1, :4]), together[1, :4])


def test_a_bad_step_changes_nothing_and_leaves_nothing_behind(tmp_path):
    base, steps = save_tiny(tmp_path / "m.pth", "7"), steps_of(6, 3)
    stepper, tuned = make_stepper(base, **MEFT)
    stepper.step(steps[0], 1e-2, 0.1)
    head = tuned.model.head.weight
    sound, head.data = head.data, head.data * torch.nan
    assert stepper.step(steps[2], 1e-2, 0.1).read().skipped
    head.data = sound
    tokens = steps[2][0].tokens
    stepper.step([batch_of(tokens, torch.full_like(tokens, -100))], 1e-2, 0.1)
    stepper.step(steps[1], 1e-2, 0.1)
    torch.testing.assert_close(stepper.trained(), train(base, steps[:2])[2], rtol=0, atol=0)


def test_predicted_gpu_memory_is_near_state_tunings_whatever_the_layers(tmp_path):
    from benchmarks.cases import MODELS, RandomWeights
    from rwkv_peft.checkpoints.read import ModelFile
    from rwkv_peft.methods.plan import plan_weights

    shape = MODELS["6-1.6B"]

    def predicted(**flags):
        settings = settings_for("m.pth", accelerator="gpu", dry_run=True, **flags)
        base = ModelFile(tmp_path, shape, RandomWeights(shape, "cpu"))
        plan, hardware = plan_weights(base, settings.method), choose_hardware(settings, shape)
        return plan_memory(plan, settings, hardware, (2, 256)).total / 2**30

    assert (
        predicted(peft="meft")
        < predicted(state_tune=True) + 1
        < predicted(peft="meft", meft_on_gpu=True)
    )
    every, two = (predicted(peft="meft", grad_cp="1", meft_layers=(n,)) for n in ("all", "0-1"))
    assert every == pytest.approx(two, abs=0.01)


@pytest.fixture(scope="module")
def card_base(tmp_path_factory):
    path = tmp_path_factory.mktemp("card") / "base.pth"
    return save_tiny(path, "6", n_layer=3, n_embd=128, head_size=64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [{}, {"meft_experts": 2, "recomputed": 2}, {"op": "torch"}, {"meft_on_gpu": True}],
    ids=str,
)
def test_the_card_trains_like_the_dense_implementation(card_base, flags):
    *_, stepper = assert_trains_like_dense(
        card_base, steps_of(16), **CARD, precision="fp32", **flags
    )
    assert len(stepper.graphs) == ("op" not in flags)
    for name, tensor in stepper.state_dict().items():
        if ".meft." in name:
            assert tensor.is_cuda if "meft_on_gpu" in flags else tensor.is_pinned()


@pytest.mark.gpu
def test_graphs_offload_and_resuming_change_no_bit_in_bf16(card_base):
    steps = steps_of(16, 6)
    *_, expected, _ = train(card_base, steps, **CARD, cuda_graph=False, meft_on_gpu=True)
    *_, paused = train(card_base, steps[:3], **CARD)
    stepper, _ = make_stepper(card_base, **MEFT, **CARD)
    stepper.load_state_dict(snapshot(paused.state_dict()))
    for batches in steps[3:]:
        stepper.step(batches, 1e-2, 0.1)
    torch.testing.assert_close(snapshot(stepper.trained()), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_generation_replays_the_transfers(card_base, tmp_path, caplog):
    from rwkv_peft.config.method import AdapterSettings
    from rwkv_peft.methods.load import load_for_inference

    nudge(tune(card_base, peft="meft", meft_neurons=150, meft_topk=3)).save(tmp_path / "a.pth")
    adapter, written = AdapterSettings(adapter=str(tmp_path / "a.pth")), []
    for device, backend in (("cpu", "torch"), ("cuda", "triton")):
        model = load_for_inference(
            str(card_base), adapter, torch.device(device), torch.float32, backend
        )
        with decoding(model, SamplingSettings(temperature=0)) as decoder:
            tokens = decoder.tokens(list(range(1, 17)))
            written.append([next(tokens) for _ in range(8)])
    assert model.blocks[0].ffn.meft.key.is_pinned()
    assert written[0] == written[1]
    assert "without CUDA graphs" not in caplog.text

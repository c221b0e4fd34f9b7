"""What each method trains, how it starts and continues, and what is refused before loading."""

import logging
import weakref
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.config.method import MethodSettings
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.build import build_model
from rwkv_peft.methods.plan import plan_model, plan_weights
from tests.methods.tuning import CPU, load, logits_of, nudge, plan, read, saved_run, tune
from tests.oracle import oracle_logits
from tests.tiny import VERSIONS, random_tensors, random_tokens, save_tiny, tiny_shape

TOKENS = random_tokens(1, 12)[0]
NEW = ModelSettings(n_layer=2, n_embd=32, head_size_a=16)


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base.pth", "7")


def in_layer_1(names):
    return {n.removeprefix("blocks.1.") for n in names if not n.startswith("blocks.0.")}


NORMS = {f"{norm}.{kind}" for norm in ("ln1", "ln2", "att.ln_x") for kind in ("weight", "bias")}
LN_OUT = {"ln_out.weight", "ln_out.bias"}
ENDS = {"emb.weight", "head.weight"}
TIME = {
    *(f"att.x_{letter}" for letter in "rwkvag"),
    *(f"att.{letter}{index}" for letter in "wav" for index in range(3)),
    *("att.g1", "att.g2", "att.k_k", "att.k_a", "att.r_k", "ffn.x_k"),
}
ATT = {f"att.{n}.lora_{side}" for n in ("receptance", "key", "value", "output") for side in "AB"}
FFN = {f"ffn.{name}.lora_{side}" for name in ("key", "value") for side in "AB"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ATT | NORMS | TIME),
        ({"lora_parts": ("ffn",)}, FFN),
        ({"lora_parts": ("ln",)}, NORMS),
        ({"lora_parts": ("att", "ln_out"), "emb": True}, ATT | LN_OUT | ENDS),
        ({"train_parts": ("ln", "head")}, ATT | FFN | NORMS | LN_OUT | {"head.weight"}),
        ({"lora_parts": ("ffn",), "train_parts": ("time",)}, FFN | TIME),
        ({"lora_parts": ("ffn",), "state_tune": True}, FFN | {"att.time_state"}),
    ],
)
def test_parts_decide_what_trains_and_is_saved(tmp_path, base, settings, expected):
    path, tuned = saved_run(tmp_path / "run", base, peft="lora", **settings)
    training = {name for name, p in tuned.model.named_parameters() if p.requires_grad}
    assert in_layer_1(training) == expected
    assert read(path).keys() == training
    assert 0 <= path.stat().st_size - tuned.plan.saved_bytes < 300 * len(training) + 1000
    torch.testing.assert_close(logits_of(load(base, path), TOKENS), logits_of(tuned.model, TOKENS))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("peft", ["lora", "pissa", "miss", "lisa", "none"])
def test_every_method_starts_as_the_base(tmp_path, version, peft):
    base = save_tiny(tmp_path / "base.pth", version)
    logits = logits_of(tune(base, peft=peft).model, TOKENS)
    torch.testing.assert_close(logits, oracle_logits(base, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rank", [5, 8, 40])
def test_miss_adds_the_sums_of_zero_padded_groups(tmp_path, base, rank):
    path, tuned = saved_run(tmp_path / "run", base, peft="miss", lora_r=rank, lora_parts=("ffn",))
    tensors = read(base)
    for name, disha in read(path).items():
        weight = tensors[name.replace("disha", "weight")]
        inputs = torch.nn.functional.pad(torch.eye(weight.shape[1]), (0, -weight.shape[1] % rank))
        weight += (inputs.view(len(inputs), -1, rank).sum(1) @ disha).t()
    expected = oracle_logits(tensors, TOKENS)
    for model in (tuned.model, load(base, path)):
        torch.testing.assert_close(logits_of(model, TOKENS), expected, rtol=0, atol=1e-4)


def test_dtypes_in_a_bf16_run(base):
    model = tune(base, torch.bfloat16, peft="lora", lora_parts=("att",), state_tune=True).model
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    for name in ("emb.weight", "blocks.1.att.key.weight", "blocks.1.att.w1"):
        assert dtypes[name] == torch.bfloat16
    for name in ("key.lora_A", "time_state", "w0", "r_k"):
        assert dtypes[f"blocks.1.att.{name}"] == torch.float32


class Lazy(Mapping):
    """Makes each tensor anew, and notes the most that were alive at once."""

    def __init__(self, tensors):
        self.tensors, self.made, self.most_alive = tensors, [], 0

    def __getitem__(self, name):
        tensor = self.tensors[name].half()
        self.made.append(weakref.ref(tensor))
        self.most_alive = max(self.most_alive, sum(made() is not None for made in self.made))
        return tensor

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


@pytest.mark.parametrize("peft", ["lora", "pissa"])
@pytest.mark.parametrize("quant", ["int8", "nf4"])
def test_the_dense_model_never_exists_whole(peft, quant):
    shape = tiny_shape("6")
    weights = Lazy(random_tensors(shape))
    planned = plan_weights(ModelFile(Path("x"), shape, weights), MethodSettings(peft, quant=quant))
    assert not weights.made
    model = build_model(planned, CPU, torch.bfloat16, "torch", 0).model
    assert weights.most_alive <= 2
    assert all(layer.weight.element_size() == 1 for layer in model.linears().values())
    sizes = [(n, p.shape, p.dtype) for n, p in planned.skeleton(torch.bfloat16).named_parameters()]
    assert sizes == [(n, p.shape, p.dtype) for n, p in model.named_parameters()]


@pytest.mark.parametrize(
    ("peft", "last", "expected"),
    [
        ("lora", torch.bfloat16, torch.bfloat16),
        ("lora", torch.float16, torch.float32),
        ("pissa", torch.bfloat16, torch.float32),
    ],
)
def test_4_bit_scales_are_as_small_as_keeps_them_exact(tmp_path, peft, last, expected):
    tensors = {name: t.bfloat16() for name, t in random_tensors(tiny_shape("7")).items()}
    tensors["blocks.1.ffn.value.weight"] = tensors["blocks.1.ffn.value.weight"].to(last)
    torch.save(tensors, tmp_path / "base.pth")
    path, tuned = saved_run(tmp_path / "run", tmp_path / "base.pth", peft=peft, quant="nf4")
    for model in (tuned.model, load(tmp_path / "base.pth", path)):
        assert {layer.scales.dtype for layer in model.linears().values()} == {expected}


@pytest.mark.parametrize("quant", ["int8", "nf4", "fp4", "fp8"])
def test_no_dequantized_weight_is_kept_for_backward(base, quant, monkeypatch):
    model = tune(base, peft="lora", lora_parts=("att", "ffn"), quant=quant).model
    weight_format = type(model.blocks[0].att.key.format)
    dequantize, dense = weight_format.dequantize, []

    def noted(*arguments):
        weight = dequantize(*arguments)
        dense.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(weight_format, "dequantize", noted)
    hidden, _ = model(TOKENS[None])
    assert hidden.requires_grad
    assert len(dense) == 12
    assert all(storage() is None for storage in dense)


def test_training_leaves_the_mapped_base_alone(base):
    tuned = nudge(tune(base))
    assert all(torch.equal(tuned.base[name], tensor) for name, tensor in read(base).items())


@pytest.mark.parametrize("peft", ["lora", "pissa", "miss"])
def test_continuing_takes_everything_from_the_record(tmp_path, base, peft):
    settings = {"lora_r": 3, "lora_alpha": 5, "quant": "nf4", "train_parts": ("emb",)}
    path, first = saved_run(tmp_path / "run", base, peft=peft, **settings)
    second = tune(base, seed=9, peft=peft, lora_load=str(path))
    assert second.record == first.record
    assert second.trained().keys() == first.trained().keys()
    assert torch.equal(logits_of(second.model, TOKENS), logits_of(first.model, TOKENS))


def test_continuing_with_other_parts_loses_nothing(tmp_path, base):
    path, first = saved_run(tmp_path / "a", base, peft="lora", state_tune=True)
    later, second = saved_run(
        tmp_path / "b", base, size=0, peft="lora", lora_load=str(path), lora_parts=("ffn",)
    )
    assert in_layer_1(second.trained()) == FFN
    assert read(later).keys() == first.trained().keys() | second.trained().keys()
    torch.testing.assert_close(logits_of(load(base, later), TOKENS), logits_of(first.model, TOKENS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft": "lora", "lora_alpha": 9}, "alpha 5, not 9"),
        ({"peft": "lora", "lora_r": 4}, "has rank 3"),
        ({"peft": "lora", "quant": "nf4"}, "--quant none, not nf4"),
        ({"peft": "pissa"}, "--peft lora"),
        ({"state_tune": True}, "--peft lora"),
        ({}, "full tuning has none"),
    ],
)
def test_continuing_against_the_record_is_refused(tmp_path, base, settings, message):
    path, _ = saved_run(tmp_path / "run", base, peft="lora", lora_r=3, lora_alpha=5)
    with pytest.raises(UserError, match=message):
        plan(base, lora_load=str(path), **settings)


def test_only_the_placeholder_may_be_missing(base, caplog):
    with caplog.at_level(logging.INFO):
        assert plan(base, peft="lora", lora_load="rwkv-0").loaded is None
    assert "placeholder" in caplog.text
    with pytest.raises(UserError, match="does not exist"):
        plan(base, peft="lora", lora_load="rwkv-0.pth")


def test_flags_that_a_method_does_not_read_are_named(base, caplog):
    plan(base, peft="pissa", lora_alpha=128, lisa_k=5)
    assert "--lora_alpha, --lisa_k: no effect on PiSSA: its scale is 1" in caplog.text


@pytest.mark.parametrize(
    ("flag", "value", "actual"),
    [
        ("n_layer", 24, 2),
        ("n_embd", 2048, 32),
        ("dim_att", 64, 32),
        ("dim_ffn", 96, 128),
        ("vocab_size", 65536, 256),
        ("head_size_a", 64, 16),
        ("my_testing", "x060", "x070"),
    ],
)
def test_a_size_that_disagrees_gives_both_values(base, flag, value, actual):
    plan_model(ModelSettings(load_model=str(base), **{flag: actual}), MethodSettings())
    with pytest.raises(UserError, match=f"--{flag} is {value}, but .* has {actual}"):
        plan_model(ModelSettings(load_model=str(base), **{flag: value}), MethodSettings())


def test_refusals(tmp_path, base):
    with pytest.raises(UserError, match="has 2 layers"):
        plan(base, peft="lisa", lisa_r=3)
    with pytest.raises(UserError, match="trained model"):
        plan_model(NEW, MethodSettings(state_tune=True), 256)
    with pytest.raises(UserError, match="--load_model"):
        plan_model(ModelSettings(), MethodSettings(), 256)
    torch.save(read(base) | {"blocks.0.att.extra": torch.ones(1)}, tmp_path / "variant.pth")
    with pytest.raises(UserError, match=r"blocks\.0\.att\.extra"):
        plan(tmp_path / "variant.pth")


def test_lisa_draws_follow_the_seed_and_reach_every_layer(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "6", n_layer=5)

    def draws(seed, steps):
        tuned, seen = tune(base, seed=seed, peft="lisa", lisa_r=2, lisa_k=3), []
        for step in steps:
            changed = tuned.select(step)
            frozen = {n for n, p in tuned.model.named_parameters() if not p.requires_grad}
            assert len(frozen) == 3 * 8
            assert frozen <= tuned.switched
            seen.append({name.split(".")[1] for name in tuned.switched - frozen})
            assert len(seen) == 1 or changed == (seen[-1] != seen[-2])
        return seen

    first = draws(0, range(60))
    assert all(first[step] == first[step - step % 3] for step in range(60))
    assert set().union(*first) == set("01234")
    assert draws(0, [31]) == [first[31]]
    assert draws(1, range(60)) != first


def test_lisa_saves_undrawn_layers_exactly(tmp_path, base):
    tuned = nudge(tune(base, torch.bfloat16, peft="lisa", lisa_r=1))
    tuned.save(tmp_path / "rwkv-0.pth")
    before, after = read(base), read(tmp_path / "rwkv-0.pth")
    assert list(after) == list(before)
    for name, parameter in tuned.model.named_parameters():
        assert torch.equal(after[name], before[name]) != parameter.requires_grad


@pytest.mark.parametrize(("size", "dtype"), [(0.05, torch.bfloat16), (1e-5, torch.float32)])
def test_a_whole_model_is_saved_wide_enough_for_its_update(tmp_path, size, dtype):
    base = save_tiny(tmp_path / "base.pth", "6", dtype=torch.bfloat16)
    nudge(tune(base, torch.bfloat16), size).save(tmp_path / "rwkv-0.pth")
    assert {tensor.dtype for tensor in read(tmp_path / "rwkv-0.pth").values()} == {dtype}


def test_an_adapter_from_scratch_is_usable_with_its_initial_model(tmp_path):
    settings = MethodSettings(peft="lora", lora_parts=("att",))
    tuned = nudge(build_model(plan_model(NEW, settings, 256), CPU, torch.float32, "torch", 0))
    tuned.save_initial(tmp_path)
    tuned.save(tmp_path / "rwkv-0.pth")
    assert in_layer_1(read(tmp_path / "rwkv-0.pth")) == ATT | ENDS | NORMS | LN_OUT
    model = load(tmp_path / "rwkv-init.pth", tmp_path / "rwkv-0.pth")
    expected = logits_of(tuned.model, TOKENS)
    torch.testing.assert_close(logits_of(model, TOKENS), expected, rtol=0, atol=1e-4)
    resumed = plan_model(NEW, settings, 256, resume_folder=tmp_path)
    assert resumed.layout == tuned.plan.layout
    assert resumed.initial_files(tmp_path) == []


def test_a_failed_save_leaves_no_record(tmp_path, base):
    (tmp_path / "rwkv-0.pth").mkdir()
    with pytest.raises(UserError):
        tune(base, peft="lora").save(tmp_path / "rwkv-0.pth")
    assert not (tmp_path / "rwkv-0.json").exists()

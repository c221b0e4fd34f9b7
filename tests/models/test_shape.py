from dataclasses import replace

import pytest
import torch

from rwkv_peft.errors import UserError
from rwkv_peft.models.initialise import initial_tensors
from rwkv_peft.models.shape import ModelShape
from tests.tiny import VERSIONS, tiny_shape


@pytest.mark.parametrize("version", VERSIONS)
def test_a_shape_is_read_back_from_its_tensors(version):
    shape = tiny_shape(version, n_layer=3, n_embd=40, dim_att=48, dim_ffn=77, head_size=12)
    shape = replace(shape, has_time_state=version != "4", has_unused_value_gate=version == "7")
    assert ModelShape.from_tensors(shape.tensor_shapes()) == shape


@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
def test_any_missing_or_misshapen_tensor_is_refused(version):
    tensors = tiny_shape(version).tensor_shapes()
    for name, dims in tensors.items():
        others = {other: size for other, size in tensors.items() if other != name}
        for broken in (others, others | {name: (*dims, 2)}, others | {name: ()}):
            with pytest.raises(UserError):
                ModelShape.from_tensors(broken)


def test_an_unknown_tensor_is_named():
    tensors = tiny_shape("7").tensor_shapes() | {"blocks.0.ffn.s_emb.weight": (256, 4)}
    with pytest.raises(UserError, match="s_emb"):
        ModelShape.from_tensors(tensors)


def test_new_models_have_the_released_sizes():
    assert ModelShape.fresh("6", 24, 2048, 65536).parameter_count == pytest.approx(1.6e9, rel=0.01)
    assert ModelShape.fresh("7", 12, 768, 65536).parameter_count == pytest.approx(191e6, rel=0.01)


def test_initial_values_follow_the_formulas():
    """At channel 8 of 32 in block 1 of 4, worked by hand."""
    six, seven = (dict(initial_tensors(tiny_shape(version, n_layer=4), 0)) for version in "67")
    ramp = 8 / 31
    expected = [
        (six, "att.time_maa_v", 1 - 0.25**0.75 - 0.1),
        (six, "att.time_maa_g", 1 - 0.25**0.375),
        (six, "ffn.time_maa_r", 1 - 0.25**0.75),
        (six, "att.time_decay", -6 + 5 * ramp ** (0.7 + 1.3 / 3)),
        (six, "att.time_faaaa", (1 - ramp) / 3 - 0.1),
        (six, "att.ln_x.weight", 0.5**0.7),
        (seven, "att.x_w", 1 - 0.25**0.675),
        (seven, "ffn.x_k", 1 - 0.25 ** (0.75**4)),
        (seven, "att.w0", -5.5 + 6 * ramp ** (1 + (1 / 3) ** 0.3) + 2.5 / 15**2),
        (seven, "att.k_a", 1.02),
    ]
    for tensors, name, value in expected:
        assert tensors[f"blocks.1.{name}"].flatten()[8].item() == pytest.approx(value, abs=1e-6)
    key = six["blocks.1.att.key.weight"]
    torch.testing.assert_close(key @ key.t(), 0.01 * torch.eye(32))
    assert not any(seven[f"blocks.1.{name}"].any() for name in ("att.w1", "ffn.value.weight"))

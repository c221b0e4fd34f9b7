"""Linear layers on kernels, through each way to multiply, against plain torch."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rwkv_peft.ops.dropout import Dropout, dropped
from rwkv_peft.ops.linear import LowRank, adapted_linear
from rwkv_peft.ops.matrix import Matrix
from tests.accuracy import TOLERANCE, assert_matches

kernels = pytest.importorskip("rwkv_peft.ops.kernels.linear")
matmul = pytest.importorskip("rwkv_peft.ops.kernels.matmul")


@pytest.fixture(params=[False, True], ids=["cuBLAS", "ours"])
def any_product(request, monkeypatch, device):
    """Whatever the sizes, with few enough programs that each takes several tiles."""
    if request.param and device.type == "cuda" and not matmul.is_hopper(device):
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(kernels, "suits_matmul", lambda *_: request.param)
    monkeypatch.setattr(matmul, "multiprocessors", lambda _: 3)


def plain_layer(x, weight, low_rank, dropout, activate=False, activated=False):
    out = x @ weight.t()
    if low_rank:
        out = out + low_rank.scale * dropped(x, dropout) @ low_rank.down.t() @ low_rank.up.t()
    return out.relu() ** 2 if activate else out


def fused_layer(x, weight, *branch, **flags):
    return adapted_linear(x, Matrix(weight), *branch, **flags, fused=True)


def check_pair(device, sizes, ranks, dropping=0.0, frozen=True, sole_use=True):
    """Two layers with the activation between them. A rank of 0 leaves a layer without a branch."""
    rows, width, inner = sizes
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    seed = torch.tensor([3], dtype=torch.int32, device=device)

    def matrix(*dims):
        return (torch.randn(dims) / dims[1] ** 0.5).to(device, dtype)

    weights = {"weight0": matrix(inner, width), "weight1": matrix(width, inner)}
    inputs = {"x": torch.randn(1, rows, width).to(device, dtype)} | ({} if frozen else weights)
    for layer, (rank, weight) in enumerate(zip(ranks, weights.values(), strict=True)):
        if rank:
            inputs[f"down{layer}"] = matrix(rank, weight.size(1))
            inputs[f"up{layer}"] = matrix(len(weight), rank)

    def pair(apply, x, **given):
        def parts(layer):
            weight = (weights | given)[f"weight{layer}"].to(x.dtype)
            if not ranks[layer]:
                return weight, None, None
            low_rank = LowRank(given[f"down{layer}"], given[f"up{layer}"], 0.5)
            return weight, low_rank, Dropout(dropping, seed, layer) if dropping else None

        squares = apply(x, *parts(0), activate=True)
        out = apply(squares, *parts(1), activated=sole_use)
        return {"out": out} | ({} if sole_use else {"squares": squares})

    assert_matches(partial(pair, plain_layer), partial(pair, fused_layer), inputs, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ((8, 72), {"dropping": 0.3}),
        ((8, 0), {"sole_use": False}),
        ((0, 8), {"frozen": False}),
        ((0, 0), {}),
    ],
)
def test_a_feed_forward_pair(any_product, device, ranks, options):
    check_pair(device, (150, 72, 264), ranks, **options)


def test_ranks_beyond_the_kernels_mix_with_others(device):
    for ranks in [(264, 8), (8, 264)]:
        check_pair(device, (20, 16, 24), ranks, dropping=0.1)


@settings(
    max_examples=6,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(rows=st.integers(40, 1300), width=st.integers(2, 40), transposed=st.booleans())
def test_tiles_cover_any_size(any_product, device, rows, width, transposed):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    weight = torch.randn(8 * width, 16).to(device, dtype)
    matrix = Matrix(weight.t().contiguous(), transposed=True) if transposed else Matrix(weight)
    assert_matches(
        lambda x: {"out": x @ weight.double().t()},
        lambda x: {"out": adapted_linear(x, matrix, fused=True)},
        {"x": torch.randn(rows, 16).to(device, dtype)},
        TOLERANCE[dtype],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 4, 8, 32, 64, 128, 256])
@pytest.mark.parametrize("dropping", [0.0, 0.1])
def test_real_sizes_on_the_card(device, rank, dropping):
    check_pair(device, (4001, 1024, 4096), (rank, rank), dropping)

"""The CUDA kernels against the step-by-step recurrences: on a card, or else emulated by g++."""

import ctypes
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from rwkv_peft.ops import cuda_wkv
from tests.accuracy import (
    TOLERANCE,
    assert_last_row_stands_alone,
    assert_matches,
    outputs_and_gradients,
    relative_rms,
)
from tests.ops import test_wkv4, test_wkv6, test_wkv7
from tests.tiny import model_from, random_tensors, random_tokens, tiny_shape

RECURRENCES = {4: test_wkv4, 5: test_wkv6, 6: test_wkv6, 7: test_wkv7}
EMULATOR = Path(__file__).with_name("emulated_cuda")
# One of Triton's gaps, with a head that ends inside a slice and inside a quad of values.
ODD_SIZE = 10


@pytest.fixture(scope="module", autouse=True)
def emulator_without_a_card(tmp_path_factory):
    if torch.cuda.is_available():
        yield
        return
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs a CUDA card, or g++ on Linux")

    @cache
    def library(kernels):
        path = tmp_path_factory.mktemp("emulated") / "wkv.so"
        compiler = ["g++", "-shared", "-fPIC", "-w", f"-I{EMULATOR}", "-xc++", *kernels.flags()]
        subprocess.run([*compiler, kernels.source, "-o", path], check=True)
        return ctypes.CDLL(path)

    def launch(kernels, entry, job, device):
        assert not getattr(library(kernels), entry)(ctypes.byref(job), None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_wkv, "_launch", launch)
        yield


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Whatever the kernels leave unwritten is NaN."""

    def new_empty(x, *shape, **options):
        return x.new_zeros(*shape, **options).fill_(torch.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def draw(version, shape, *spread, **options):
    if version == 4:
        return test_wkv4.draw((*shape[:2], shape[2] * shape[3]), *spread, **options)
    if version == 5:
        options["version"] = 5
    return RECURRENCES[version].draw(shape, *spread, **options)


def operator(version, backend="cuda"):
    return partial(RECURRENCES[version].operator, backend)


def check(version, inputs):
    RECURRENCES[version].check("cuda", inputs)


@pytest.mark.parametrize("version", [4, 5, 6, 7])
@pytest.mark.parametrize("length", [1, 16, 37])
def test_kernels_match_the_recurrence(version, length, device):
    check(version, draw(version, (2, length, 2, ODD_SIZE), device=device))


@pytest.mark.parametrize("version", [4, 6, 7])
def test_kernels_restart_at_each_document(version, device):
    check(version, draw(version, (1, 55, 2, ODD_SIZE), lengths=[0, 1, 32, 0, 22, 0], device=device))


@pytest.mark.parametrize(
    ("version", "spread"),
    [(4, 60), (6, test_wkv6.STRONG), (6, (-20, 200)), (7, test_wkv7.SLOW), (7, test_wkv7.STRONG)],
)
def test_kernels_hold_at_extreme_inputs_from_an_empty_state(version, spread, device):
    check(version, draw(version, (1, 40, 1, ODD_SIZE), spread, device=device) | {"state": None})


@pytest.mark.parametrize(("version", "size"), [(6, 64), (7, 96)])
def test_large_heads(version, size, device):
    check(version, draw(version, (1, 18, 2, size), device=device))


@pytest.mark.parametrize("version", [6, 7])
def test_one_state_shared_by_all_rows_is_tuned_and_only_inputs_are_saved(version, device):
    inputs = draw(version, (2, 20, 1, ODD_SIZE), device=device)
    shared = inputs["state"][:1].requires_grad_()
    inputs["state"] = shared.expand(2, -1, -1, -1)
    y = operator(version)(**inputs)["y"]
    own = {x.data_ptr() for x in inputs.values() if x is not None}
    extra = [x for x in y.grad_fn.saved_tensors if x is not None and x.data_ptr() not in own]
    assert sum(x.numel() for x in extra) <= 5 * ODD_SIZE
    expected = RECURRENCES[version].step_by_step(**inputs)["y"]
    gradients = (torch.autograd.grad(z.square().sum(), shared)[0] for z in (y, expected))
    assert relative_rms(*gradients) < 1e-5


@pytest.mark.parametrize("version", ["4", "5.1", "6", "7"])
def test_a_model_without_triton_carries_its_state_and_gradients(version, device, monkeypatch):
    monkeypatch.setattr("rwkv_peft.ops.backend._triton_starts", lambda: False)
    tensors = random_tensors(tiny_shape(version, n_embd=2 * ODD_SIZE, head_size=ODD_SIZE))
    tokens = random_tokens(1, 19).to(device)

    def gradients(backend):
        model = model_from(tensors, backend=backend, device=device)
        model.recomputed_blocks = 1
        _, state = model(tokens[:, :-1])
        hidden, _ = model(tokens[:, -1:], state)
        model.loss(hidden, tokens[:, :1], 1.0).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    assert relative_rms(gradients("cuda"), gradients("torch")) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_bf16_on_the_card(version):
    check(version, draw(version, (2, 100, 3, 64), dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "size"), [(4, 64), (6, 128), (7, 48)])
def test_documents_in_fp16_on_the_card(version, size):
    options = {"lengths": [0, 1, 32, 0, 37], "dtype": torch.float16, "device": "cuda"}
    check(version, draw(version, (1, 70, 3, size), **options))


@pytest.mark.gpu
@pytest.mark.parametrize("version", [4, 6, 7])
def test_errors_do_not_grow_with_length(version):
    inputs = draw(version, (1, 32768, 1, 64), dtype=torch.bfloat16, device="cuda")
    assert_matches(operator(version, "torch"), operator(version), inputs, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize("version", [4, 6, 7])
def test_results_repeat_exactly_also_from_a_graph(version):
    inputs = draw(version, (3, 200, 4, 64), dtype=torch.bfloat16, device="cuda")
    first, second = (outputs_and_gradients(operator(version), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)

    def gradient():
        k = inputs["k"].detach().requires_grad_()
        y = operator(version)(**inputs | {"k": k})["y"]
        return torch.autograd.grad(y, k, y)[0]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradient()
    inputs["v"].normal_()
    graph.replay()
    assert torch.equal(replayed, gradient())


@pytest.mark.gpu
def test_version_4_beyond_32_bit_offsets():
    parameters = torch.zeros(2, 4096, device="cuda")
    assert_last_row_stands_alone(
        lambda k, v: test_wkv4.wkv4(k, v, *parameters, backend="cuda")[0], 2, row=(4096, 4096)
    )


@pytest.mark.gpu
def test_checkpoints_beyond_32_bit_offsets():
    """They have four times an input's elements, so they pass 2^31 long before it does."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    parameters = test_wkv7.Wkv7Parameters(*torch.rand(5, 64, 64, device="cuda"))

    def last_rows(x):
        leaves = [x.detach().requires_grad_() for _ in range(5)]
        y = test_wkv7.wkv7(*leaves, parameters, backend="cuda")[0]
        return [z[-1].clone() for z in (y, *torch.autograd.grad(y, leaves, x))]

    x = torch.randn(33, 4096, 64, 64, dtype=torch.bfloat16, device="cuda")
    assert all(map(torch.equal, last_rows(x), last_rows(x[-1:])))

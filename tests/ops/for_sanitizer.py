"""Launches every recurrence kernel and the matrix product on ragged sizes, with no references.

export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --tool memcheck --report-api-errors no python -m tests.ops.for_sanitizer

Triton's loader tries a function attribute that older drivers refuse, and then falls back. Without
`--report-api-errors no`, each refusal counts as an error.
"""

import sys
from functools import partial
from unittest import mock

import torch

from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.kernels.matmul import Branch, matmul
from rwkv_peft.ops.kernels.wkv7_guard import Guard
from tests.accuracy import outputs_and_gradients
from tests.ops import test_cuda_wkv

ON_THE_CARD = {"dtype": torch.bfloat16, "device": "cuda"}


def recurrence(backend, version):
    operator = partial(test_cuda_wkv.RECURRENCES[version].operator, backend)
    for rows, lengths in [(2, None), (1, [0, 1, 128, 0, 71, 0])]:
        inputs = test_cuda_wkv.draw(version, (rows, 200, 2, 64), lengths=lengths, **ON_THE_CARD)
        outputs_and_gradients(operator, inputs)


def triton():
    for version in range(4, 8):
        recurrence("triton", version)
    with mock.patch("rwkv_peft.ops.kernels.wkv7._splits_documents", return_value=False):
        recurrence("triton", 7)
    verdict = Guard.verdict
    with mock.patch.object(Guard, "verdict", lambda guard: verdict(guard).fill_(True)):
        recurrence("triton", 7)


def cuda():
    for version in range(4, 8):
        recurrence("cuda", version)


@mock.patch("rwkv_peft.ops.kernels.matmul.multiprocessors", lambda _: 2)
def products():
    """Hopper only."""
    sizes = [(300, 200), (200, 520), (300, 72), (72, 520), (300, 520)]
    x, matrix, low, factor, squares = (torch.rand(size, **ON_THE_CARD) for size in sizes)
    dropout = Dropout(0.1, torch.ones(1, dtype=torch.int32, device="cuda"), 0)
    matmul(x, matrix.t().contiguous().t(), Branch(low, factor), square=True)
    matmul(x, matrix, Branch(low, factor, dropout), squares=squares)


if __name__ == "__main__":
    for launch in (triton, cuda, products):
        if launch.__name__ in sys.argv or len(sys.argv) == 1:
            launch()
    torch.cuda.synchronize()

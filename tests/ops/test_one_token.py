import pytest
import torch

from rwkv_peft.ops.linear import adapted_linear
from rwkv_peft.ops.matrix import Matrix


@pytest.fixture(params=[1, 2, 5, 64], autouse=True)
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def by_columns(rows, columns):
    return torch.randn(columns, rows).t()


@pytest.mark.parametrize("activated", [False, True])
def test_any_number_of_threads_gives_the_product(activated):
    for rows, columns in torch.randint(1, 50, (40, 2)).tolist():
        weight, x = by_columns(rows, columns), torch.randn(1, 1, columns)
        x = x.relu() ** 2 if activated else x
        expected = x.double() @ weight.double().t()
        out = adapted_linear(x, Matrix(weight), activated=activated)
        torch.testing.assert_close(out, expected.float())


def test_silent_neurons_are_not_read_and_a_nan_is():
    weight, x = by_columns(4, 6), torch.zeros(1, 1, 6)
    weight[:, 0] = torch.nan
    assert adapted_linear(x, Matrix(weight), activated=True).tolist() == [[[0] * 4]]
    x[..., 3] = torch.nan
    assert adapted_linear(x, Matrix(weight), activated=True).isnan().all()

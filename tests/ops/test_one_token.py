import pytest
import torch

from rwkv_peft.ops.linear import adapted_linear
from rwkv_peft.ops.matrix import Matrix


@pytest.fixture(params=[1, 2, 5, 64], autouse=True)
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def by_columns(rows, columns):
    return torch.randn(columns, rows).t()


@pytest.mark.parametrize("squared", [False, True])
def test_any_number_of_threads_gives_the_product(squared):
    for rows, columns in torch.randint(1, 50, (40, 2)).tolist():
        weight, x = by_columns(rows, columns), torch.randn(1, 1, columns)
        expected = (x.relu() ** 2 if squared else x).double() @ weight.double().t()
        out = adapted_linear(x, Matrix(weight), None, squared=squared)
        torch.testing.assert_close(out, expected.float())


def test_silent_neurons_are_not_read_and_a_nan_is():
    weight, x = by_columns(4, 6), -torch.ones(1, 1, 6)
    weight[:, 0] = torch.nan
    assert adapted_linear(x, Matrix(weight), None, squared=True).tolist() == [[[0] * 4]]
    x[..., 3] = torch.nan
    assert adapted_linear(x, Matrix(weight), None, squared=True).isnan().all()

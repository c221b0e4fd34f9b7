from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.oracle import oracle_logits
from tests.tiny import VERSIONS, model_from, random_tensors, random_tokens, tiny_model, tiny_shape


def logits_of(model, tokens, **options):
    return model.logits(model(tokens, **options)[0])


def gradients_of(model, tokens, **options):
    model.zero_grad()
    hidden, _ = model(tokens, **options)
    model.loss(hidden, tokens.flip(1)).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", ["rwkv4", "rwkv5.1", "rwkv5", "rwkv6", "rwkv7"])
def test_fixture_logits(fixtures, name):
    model = model_from(torch.load(fixtures / "models" / f"{name}.pth"))
    expected = load_file(fixtures / "expected" / f"{name}.safetensors")
    logits = logits_of(model, expected["tokens"].long()[None])[0]
    assert (logits - expected["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("has_time_state", [False, True])
@pytest.mark.parametrize("version", VERSIONS)
def test_random_models_match_the_rwkv_package(version, has_time_state):
    shape = tiny_shape(version, n_layer=3, n_embd=60, vocab_size=101, head_size=12, dim_ffn=77)
    tensors = random_tensors(replace(shape, has_time_state=has_time_state and version != "4"))
    tokens = random_tokens(2, 45, 101)
    logits = logits_of(model_from(tensors), tokens)
    assert (logits[1] - oracle_logits(tensors, tokens[1])).abs().max() < 1e-4


@pytest.mark.parametrize("version", VERSIONS)
def test_carrying_the_state_equals_one_pass(version):
    model, tokens = tiny_model(version, dtype=torch.float64), random_tokens(3, 40)
    state, pieces = None, []
    for piece in tokens.split([1, 1, 21, 17], dim=1):
        hidden, state = model(piece, state)
        pieces.append(hidden)
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens)[0])


@pytest.mark.parametrize("version", VERSIONS)
def test_packed_documents_start_afresh(version):
    shape = replace(tiny_shape(version), has_time_state=version != "4")
    model, tokens = model_from(random_tensors(shape), torch.float64), random_tokens(1, 40)
    bounds = torch.tensor([0, 1, 20, 20, 40, 40], dtype=torch.int32)
    apart = [model(document)[0] for document in tokens.split([1, 19, 20], dim=1)]
    torch.testing.assert_close(model(tokens, bounds=bounds)[0], torch.cat(apart, dim=1))


@pytest.mark.parametrize("version", ["4", "6", "7"])
def test_recomputed_blocks_give_the_same_gradients_under_dropout(version):
    model = model_from(random_tensors(tiny_shape(version)), dropout=0.2)
    tokens, seed = random_tokens(2, 20), torch.tensor([5], dtype=torch.int32)
    kept = gradients_of(model, tokens, seed=seed)
    model.recomputed_blocks = 2
    torch.testing.assert_close(gradients_of(model, tokens, seed=seed), kept)
    assert not torch.equal(gradients_of(model, tokens)["head.weight"], kept["head.weight"])

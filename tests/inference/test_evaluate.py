import math

import pytest
import torch

from rwkv_peft.data.batch import packed, padded
from rwkv_peft.data.corpus import Example
from rwkv_peft.inference import pieces
from rwkv_peft.inference.evaluate import Scores, evaluate
from rwkv_peft.ops.targets import IGNORED
from tests.oracle import oracle_logits
from tests.tiny import model_from, random_tensors, random_tokens, tiny_shape


def examples_and_scores(tensors):
    """Three documents, partly masked and partly predictable, and the `rwkv` package's scores."""
    examples, loss, correct, counted = [], 0.0, 0, 0
    for seed, length in enumerate((45, 3, 20)):
        tokens, targets = random_tokens(2, length, seed=seed)
        logits = oracle_logits(tensors, tokens)
        targets[::3] = logits.argmax(-1)[::3]
        targets[1::5] = IGNORED
        examples.append(Example(tokens.numpy(), targets.numpy()))
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        correct += int((logits.argmax(-1) == targets).sum())
        counted += int((targets != IGNORED).sum())
    return examples, (loss / counted, math.exp(loss / counted), correct / counted, counted)


@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
def test_scores_match_the_rwkv_package_in_every_layout(version, monkeypatch):
    tensors = random_tensors(tiny_shape(version))
    examples, expected = examples_and_scores(tensors)
    model = model_from(tensors, dropout=0.5).train()
    for piece_tokens in (4096, 21):
        monkeypatch.setattr(pieces, "PIECE_TOKENS", piece_tokens)
        for batches in (
            [padded(examples, (3, 45))],
            [padded([example], (1, len(example.tokens))) for example in examples],
            [packed(examples, 80, 4)],
        ):
            scores = evaluate(model, batches)
            found = scores.loss, scores.perplexity, scores.accuracy, scores.tokens
            assert found == pytest.approx(expected, rel=1e-4)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_model_never_sees_more_than_a_piece(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 16)
    model, sizes = model_from(random_tensors(tiny_shape("7"))), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    evaluate(model, [padded([Example(*random_tokens(2, 40).numpy())], (1, 40))])
    assert sizes == [16, 16, 8]


def test_a_diverged_loss_and_no_tokens_do_not_raise():
    assert Scores.from_sums(1e6, 0, 10).perplexity == math.inf
    assert math.isnan(Scores.from_sums(0, 0, 0).loss)

import itertools

import pytest
import torch

from rwkv_peft.config.inference import SamplingSettings
from rwkv_peft.config.method import AdapterSettings
from rwkv_peft.data.batch import padded
from rwkv_peft.data.corpus import Example
from rwkv_peft.inference import pieces
from rwkv_peft.inference.decoder import decoding
from rwkv_peft.inference.evaluate import evaluate
from rwkv_peft.methods.load import load_for_inference
from tests.methods.tuning import load, logits_of, saved_run
from tests.tiny import random_tokens, save_tiny

pytestmark = pytest.mark.gpu

PROMPTS = [list(range(1, 17)), list(range(1, 33))]
CASES = [("4", {}), ("6", {"quant": "nf4"}), ("7", {"state_tune": True})]


def on_both(folder, version, **method):
    """A model with an adapter: in bf16 on the card's kernels, and in fp32 on the CPU."""
    base = save_tiny(folder / "base.pth", version, n_embd=128, head_size=64)
    adapter, _ = saved_run(folder / "run", base, 0.02, peft="lora", **method)
    settings, card = AdapterSettings(str(adapter)), torch.device("cuda")
    model = load_for_inference(str(base), settings, card, torch.bfloat16, "triton")
    return model, load(base, adapter)


def written(model, cuda_graph, temperature=1.0):
    """Two turns' tokens, and the number of graphs that made them."""
    sampling = SamplingSettings(temperature=temperature, top_p=0.9, seed=0)
    with decoding(model, sampling, cuda_graph) as decoder:
        turns = [list(itertools.islice(decoder.tokens(prompt), 16)) for prompt in PROMPTS]
        return turns, len(decoder.graphs)


@pytest.mark.parametrize(("version", "method"), CASES)
def test_the_graph_writes_what_the_model_would(tmp_path, version, method, monkeypatch):
    model, reference = on_both(tmp_path, version, **method)
    assert written(model, True) == (written(model, False)[0], 1)

    tokens = written(model, True, temperature=0)[0][1]
    logits = logits_of(reference, PROMPTS[1] + tokens)[31:-1]
    shortfall = logits.amax(-1) - logits[range(16), tokens]
    assert shortfall.max() < 0.1 * logits.std()  # bf16 may only swap near ties

    monkeypatch.setattr(pieces, "PIECE_TOKENS", 16)
    batches = [padded([Example(*random_tokens(2, 48).numpy())], (1, 48))]
    expected = evaluate(reference, batches).loss
    assert evaluate(model, batches).loss == pytest.approx(expected, rel=5e-3)


def test_a_step_that_cannot_be_captured_still_runs(tmp_path, caplog):
    model, _ = on_both(tmp_path, "7", state_tune=True)
    expected, _ = written(model, False)
    # Waiting for the card is forbidden during capture.
    model.register_forward_pre_hook(lambda *_: torch.cuda.current_stream().synchronize())
    assert written(model, True) == (expected, 0)
    assert caplog.text.count("without CUDA graphs") == 1

"""The peer's step: flash-linear-attention's RWKV-7 under Hugging Face's `peft`, in a bare loop.

Needs `pip install flash-linear-attention peft`. It gets every advantage: bf16 adapters with no fp32
masters, fused AdamW, no recomputation, and neither data loading nor logging.
"""

import statistics
import time
from collections.abc import Callable

import torch
from fla.models import RWKV7Config, RWKV7ForCausalLM
from peft import LoraConfig, get_peft_model

from benchmarks.cases import MODELS, Case
from benchmarks.precompile import Precompiler


def peer_model(case: Case, device: str) -> torch.nn.Module:
    shape = MODELS[case.model]
    config = RWKV7Config(
        hidden_size=shape.n_embd,
        intermediate_size=shape.dim_ffn,
        num_hidden_layers=shape.n_layer,
        head_dim=shape.head_size,
        decay_low_rank_dim=shape.decay_rank,
        gate_low_rank_dim=shape.gate_rank,
        a_low_rank_dim=shape.alpha_rank,
        v_low_rank_dim=shape.value_rank,
        vocab_size=shape.vocab_size,
        use_cache=False,
    )
    with torch.device("meta"):
        model = RWKV7ForCausalLM(config)
    model = model.bfloat16().to_empty(device=device)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.01)
    lora = LoraConfig(
        r=case.flags["lora_r"],
        lora_alpha=case.flags["lora_alpha"],
        lora_dropout=0.01,
        target_modules=["r_proj", "k_proj", "v_proj", "o_proj", "key", "value"],
    )
    return get_peft_model(model, lora, autocast_adapter_dtype=False).train()


def seconds_of(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def measure_peer(case: Case) -> dict[str, float]:
    model = peer_model(case, "cuda")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    size = (case.micro_bsz, case.ctx_len)
    tokens = torch.randint(MODELS[case.model].vocab_size, size, device="cuda")

    def learn() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()

    def step() -> None:
        learn()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    Precompiler().prepare([learn])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median([seconds_of(step) for _ in range(9)][3:])
    return {
        "ms": 1000 * seconds,
        "tokens_per_s": tokens.numel() / seconds,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
    }

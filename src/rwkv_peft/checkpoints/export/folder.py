"""Writing a Hugging Face folder: weights, configuration and a tokenizer that needs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.checkpoints.export.precision import rounded
from rwkv_peft.checkpoints.export.tokenizer_json import longest_match_json
from rwkv_peft.checkpoints.export.vocabulary import CHAT_TEMPLATE, Vocabulary
from rwkv_peft.checkpoints.huggingface import MODEL_TYPES, WEIGHTS_FILE, folder_tensors
from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.models.shape import ModelShape

_ARCHITECTURES = {4: "RwkvForCausalLM", 6: "RWKV6ForCausalLM", 7: "RWKV7ForCausalLM"}


def write_folder(
    folder: Path,
    shape: ModelShape,
    weights: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    dtype: torch.dtype,
) -> None:
    """config.json is written last, so that a folder which has one is complete."""
    tokenizer = vocabulary.tokenizer_json or longest_match_json(vocabulary)
    texts = {
        **vocabulary.own_files,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": json.dumps(_tokenizer_config(tokenizer, vocabulary), indent=2),
        "config.json": json.dumps(_config(shape, vocabulary.end_token, dtype), indent=2),
    }
    tensors = folder_tensors(weights, shape.major, shape.n_layer, shape.head_size)
    folder.mkdir(exist_ok=True)
    try:
        write_tensors(folder / WEIGHTS_FILE, ((n, rounded(n, t, dtype)) for n, t in tensors))
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    for name, text in texts.items():
        with atomic_path(folder / name) as partial:
            partial.write_text(text + "\n", encoding="utf-8")


def _tokenizer_config(tokenizer_json: str, vocabulary: Vocabulary) -> dict[str, Any]:
    added = json.loads(tokenizer_json).get("added_tokens", ())
    end = next((token["content"] for token in added if token["id"] == vocabulary.end_token), None)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
        "eos_token": end,
        "pad_token": end,
    }


def _config(shape: ModelShape, end_token: int | None, dtype: torch.dtype) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": MODEL_TYPES[shape.major],
        "architectures": [_ARCHITECTURES[shape.major]],
        "torch_dtype": str(dtype).removeprefix("torch."),
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.n_embd,
        "intermediate_size": shape.dim_ffn,
        "num_hidden_layers": shape.n_layer,
        "bos_token_id": end_token,
        "eos_token_id": end_token,
        "tie_word_embeddings": False,
    }
    if shape.major == 6:
        config |= {
            "num_heads": shape.n_head,
            "expand_k": 1.0,
            "proj_low_rank_dim": shape.mix_rank,
            "gate_low_rank_dim": shape.decay_rank,
        }
    elif shape.major == 7:
        config |= {
            "num_heads": shape.n_head,
            "head_dim": shape.head_size,
            "decay_low_rank_dim": shape.decay_rank,
            "a_low_rank_dim": shape.alpha_rank,
            "v_low_rank_dim": shape.value_rank,
            "gate_low_rank_dim": shape.gate_rank,
        }
    return config

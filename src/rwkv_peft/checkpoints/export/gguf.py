"""GGUF files of RWKV-6 and 7, for llama.cpp."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.checkpoints.export.precision import rounded
from rwkv_peft.checkpoints.export.tokenizer_json import is_longest_match
from rwkv_peft.checkpoints.export.vocabulary import CHAT_TEMPLATE, END_NAME, Vocabulary
from rwkv_peft.errors import UserError
from rwkv_peft.models.shape import ModelShape

_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
# RWKV has no limit, but llama.cpp needs one.
_CONTEXT_LENGTH = 2**20
# RWKV-6's residual stream can outgrow fp16, so llama.cpp halves it after this many layers.
_RESCALE_EVERY = 6

_Get = Callable[[str], Tensor]
# A name, the values, and whether this is a large matrix. The rest is always fp32.
_Entries = Iterator[tuple[str, Tensor, bool]]


def write_gguf(
    path: Path,
    shape: ModelShape,
    weights: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    dtype: torch.dtype,
) -> None:
    """Holds one tensor at a time."""
    rescale_every = _RESCALE_EVERY if shape.major == 6 and dtype == torch.float16 else 0
    writer = gguf.GGUFWriter(None, f"rwkv{shape.major}")
    writer.add_name(path.stem.encode(errors="replace").decode())
    writer.add_file_type(_TYPES[dtype][1])
    _add_sizes(writer, shape, rescale_every)
    _add_vocabulary(writer, vocabulary, shape.vocab_size)
    # The header lists every tensor, so a first pass works out the shapes alone.
    sizes = shape.tensor_shapes()
    for name, tensor, large in _entries(shape, lambda n: torch.empty(sizes[n], device="meta"), 0):
        stored = dtype if large else torch.float32
        size = tensor.numel() * stored.itemsize
        writer.add_tensor_info(name, tensor.shape, np.dtype("float32"), size, _TYPES[stored][0])
    with atomic_path(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor, large in _entries(shape, weights.__getitem__, rescale_every):
                values = rounded(name, tensor, dtype if large else torch.float32)
                writer.write_tensor_data(values.view(-1).view(torch.uint8).numpy())
        finally:
            writer.close()


def _add_sizes(writer: gguf.GGUFWriter, shape: ModelShape, rescale_every: int) -> None:
    writer.add_context_length(_CONTEXT_LENGTH)
    writer.add_embedding_length(shape.n_embd)
    writer.add_block_count(shape.n_layer)
    writer.add_feed_forward_length(shape.dim_ffn)
    writer.add_layer_norm_eps(1e-5)
    writer.add_wkv_head_size(shape.head_size)
    writer.add_head_count(0)  # of attention heads
    if shape.major == 6:
        writer.add_rescale_every_n_layers(rescale_every)
        writer.add_time_mix_extra_dim(shape.mix_rank)
        writer.add_time_decay_extra_dim(shape.decay_rank)
    else:
        writer.add_decay_lora_rank(shape.decay_rank)
        writer.add_iclr_lora_rank(shape.alpha_rank)
        writer.add_value_residual_mix_lora_rank(shape.value_rank)
        writer.add_gate_lora_rank(shape.gate_rank)


def _entries(shape: ModelShape, get: _Get, rescale_every: int) -> _Entries:
    yield "token_embd.weight", get("emb.weight"), True
    yield from _norm("token_embd_norm", "blocks.0.ln0", get)
    for layer in range(shape.n_layer):
        halvings = layer // rescale_every if rescale_every else 0
        for name, tensor, large in _block(shape.major, layer, get):
            if halvings and name in ("time_mix_output.weight", "channel_mix_value.weight"):
                tensor = tensor.float() / 2**halvings
            yield f"blk.{layer}.{name}", tensor, large
    yield from _norm("output_norm", "ln_out", get)
    yield "output.weight", get("head.weight"), True


def _norm(theirs: str, ours: str, get: _Get) -> _Entries:
    for part in ("weight", "bias"):
        yield f"{theirs}.{part}", get(f"{ours}.{part}"), False


def _block(major: int, layer: int, get_any: _Get) -> _Entries:
    def get(name: str) -> Tensor:
        return get_any(f"blocks.{layer}.{name}")

    for theirs, ours in (("attn_norm", "ln1"), ("attn_norm_2", "ln2"), ("time_mix_ln", "att.ln_x")):
        yield from _norm(theirs, ours, get)
    for name, tensor in _small6(get) if major == 6 else _small7(get, layer):
        yield f"{name}.weight", tensor, False
    for name in ("receptance", "key", "value", "output", *(("gate",) if major == 6 else ())):
        yield f"time_mix_{name}.weight", get(f"att.{name}.weight"), True
    for name in ("key", "value", *(("receptance",) if major == 6 else ())):
        yield f"channel_mix_{name}.weight", get(f"ffn.{name}.weight"), True


def _small6(get: _Get) -> Iterator[tuple[str, Tensor]]:
    yield "time_mix_lerp_x", get("att.time_maa_x").flatten()
    yield "time_mix_lerp_fused", torch.stack([get(f"att.time_maa_{mix}") for mix in "wkvrg"])
    yield "time_mix_first", get("att.time_faaaa")
    yield "time_mix_decay", get("att.time_decay").flatten()
    for part in ("w1", "w2"):
        yield f"time_mix_{part}", get(f"att.time_maa_{part}").mT
        yield f"time_mix_decay_{part}", get(f"att.time_decay_{part}").mT
    for mix in "kr":
        yield f"channel_mix_lerp_{mix}", get(f"ffn.time_maa_{mix}").flatten()


def _small7(get: _Get, layer: int) -> Iterator[tuple[str, Tensor]]:
    yield "time_mix_lerp_fused", torch.stack([get(f"att.x_{mix}") for mix in "rwkvag"])
    for name in ("k_k", "k_a", "r_k"):
        yield f"time_mix_{name}", get(f"att.{name}").flatten()
    for name in "wavg":
        # The first layer has no value residual, but the loader wants one with the sizes of a.
        source = "a" if name == "v" and layer == 0 else name
        if name != "g":
            yield f"time_mix_{name}0", get(f"att.{source}0").flatten()
        yield f"time_mix_{name}1", get(f"att.{source}1").mT
        yield f"time_mix_{name}2", get(f"att.{source}2").mT
    yield "channel_mix_lerp_k", get("ffn.x_k").flatten()


def _add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary, rows: int) -> None:
    tokens = {token: (f"[PAD{token}]", gguf.TokenType.UNUSED) for token in range(rows)}
    specification = json.loads(vocabulary.tokenizer_json or "{}")
    if not specification or is_longest_match(specification):
        writer.add_tokenizer_model("rwkv")
        for token, piece in enumerate(vocabulary.pieces):
            if piece:  # llama.cpp undoes the escapes of a Python bytes literal
                tokens[token] = repr(piece)[2:-1], gguf.TokenType.NORMAL
    else:
        tokens |= _add_byte_level_bpe(writer, specification)
    if vocabulary.end_token is not None:
        tokens[vocabulary.end_token] = END_NAME, gguf.TokenType.CONTROL
        writer.add_bos_token_id(vocabulary.end_token)
        writer.add_eos_token_id(vocabulary.end_token)
    if b"\n\n" in vocabulary.pieces:
        writer.add_eot_token_id(vocabulary.pieces.index(b"\n\n"))
    writer.add_token_list([spelling for spelling, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def _add_byte_level_bpe(
    writer: gguf.GGUFWriter, specification: dict[str, Any]
) -> dict[int, tuple[str, gguf.TokenType]]:
    """Tokenizers that split text as GPT-2 and GPT-NeoX do. Returns their tokens."""
    model, splitter = specification["model"], specification.get("pre_tokenizer") or {}
    normalizer = specification.get("normalizer") or {"type": "NFC"}
    if not (
        "merges" in model
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter.get("add_prefix_space")
        and normalizer.get("type") == "NFC"
    ):
        raise UserError(
            "llama.cpp would split text differently from this tokenizer.json: GGUF export takes "
            "byte-level BPE like GPT-NeoX's, World, bytes or characters. Use --format hf."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    tokens = {token: (name, gguf.TokenType.NORMAL) for name, token in model["vocab"].items()}
    for added in specification.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added.get("special") else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    return tokens

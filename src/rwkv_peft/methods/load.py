"""A model for evaluation and generation: a base, with or without an adapter."""

from dataclasses import replace

import torch

from rwkv_peft.checkpoints.read import ModelFile, open_model
from rwkv_peft.config.method import AdapterSettings, canonical_quant
from rwkv_peft.methods.layout import Layout, check_quant, load_weights, overlay
from rwkv_peft.methods.merging import MergedWeights
from rwkv_peft.methods.parts import holds_states
from rwkv_peft.methods.saved import SavedAdapter, open_adapter
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.backend import Backend


def load_for_inference(
    base: str | ModelFile,
    settings: AdapterSettings,
    device: torch.device,
    dtype: torch.dtype,
    backend: Backend,
) -> RWKV:
    """The frozen model in eval mode. `base` is `--load_model`, or that file already opened."""
    if isinstance(base, str):
        base = open_model(base)
    if settings.adapter:
        saved = open_adapter(settings, base, may_quantize=True)
    else:
        saved = SavedAdapter("full", {}, quant=canonical_quant(settings.quant) or "none")
    check_quant(saved.quant, device)
    states = base.shape.has_time_state or holds_states(saved.tensors)
    if dtype == torch.float32 and saved.quant == "none" and not saved.meft:
        # Folding the adapter in is faster, but only fp32 keeps all of its update.
        model = Layout(base.shape, states=states).skeleton(dtype, backend)
        load_weights(model, MergedWeights(base.tensors, saved), None, device)
    else:
        adapted = tuple(saved.linears)
        layout = Layout(base.shape, saved.adapter, adapted, states, saved.quant, meft=saved.meft)
        if saved.start is None:
            layout = replace(layout, source_dtype=base.linear_dtype)
        model = layout.skeleton(dtype, backend)
        load_weights(model, overlay(saved.tensors, base.tensors), saved.start, device)
    return model.eval()

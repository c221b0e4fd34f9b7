"""Logits from the `rwkv` package, the reference implementation."""

import contextlib
import functools
import importlib.util
import io
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch


def _unchanged(function):
    return function


def without_torchscript():
    """The package's version 7 asks for it whatever the settings say, and torch 2.16 has none."""
    eager = {"ScriptModule": torch.nn.Module, "script": _unchanged, "script_method": _unchanged}
    return mock.patch.multiple(torch.jit, create=True, **eager)


@functools.cache
def _package_model(version_7):
    """The package picks its class from the environment when imported, so import it twice."""
    spec = importlib.util.find_spec("rwkv.model")
    module = importlib.util.module_from_spec(spec)
    settings = {"RWKV_V7_ON": str(int(version_7)), "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}
    # Importing it also turns TF32 on for the whole process.
    tf32 = torch.backends.cuda.matmul.allow_tf32
    with mock.patch.dict(os.environ, settings), without_torchscript():
        spec.loader.exec_module(module)
    torch.backends.cuda.matmul.allow_tf32 = tf32
    return module.RWKV, settings


def oracle_logits(model, tokens):
    """`[T, vocab]` in fp32 for a path or a dict of tensors. A `time_state` is the first state."""
    tensors = model if isinstance(model, dict) else torch.load(model, weights_only=True)
    tensors = {name: tensor.detach().float().cpu() for name, tensor in tensors.items()}
    version_7 = "blocks.0.att.r_k" in tensors
    package_model, settings = _package_model(version_7)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, settings),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        torch.save(tensors, Path(folder) / "model.pth")
        oracle = package_model(str(Path(folder) / "model"), "cpu fp32")
        state = _version_7_state(tensors) if version_7 else None
        logits, _ = oracle.forward([int(token) for token in tokens], state, full_output=True)
    return logits.view(len(tokens), -1)


def _version_7_state(tensors):
    """The package ignores a version 7 `time_state` in the file; its caller must pass it."""
    width = tensors["emb.weight"].shape[1]
    states = [tensor for name, tensor in tensors.items() if name.endswith("time_state")]
    names = [f"blocks.{layer}.att.time_state" for layer in range(len(states))]
    shift = torch.zeros(width)
    return [part.clone() for name in names for part in (shift, tensors[name], shift)] or None

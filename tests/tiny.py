"""Tiny models with random weights in which every tensor matters."""

import torch

from rwkv_peft.models.initialise import initial_tensors
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.models.shape import ModelShape

VERSIONS = ["4", "5.0", "5.1", "5.2", "6", "7"]


def tiny_shape(version, n_layer=2, n_embd=32, vocab_size=256, head_size=16, **sizes):
    return ModelShape.fresh(version, n_layer, n_embd, vocab_size, head_size=head_size, **sizes)


def random_tensors(shape, seed=0):
    """A fresh model's tensors plus noise, so that none is zero, constant or symmetric."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, tensor in initial_tensors(shape, seed):
        is_matrix = tensor.ndim > 1 and tensor.shape[-2] > 1
        spread = 0.5 / max(tensor.shape[-2:]) ** 0.5 if is_matrix else 0.1
        tensors[name] = tensor + spread * torch.randn(tensor.shape, generator=generator)
    return tensors


def save_tiny(path, version, seed=0, dtype=torch.float32, **sizes):
    """Writes a tiny model to `path` and returns the path."""
    tensors = random_tensors(tiny_shape(version, **sizes), seed)
    torch.save({name: tensor.to(dtype) for name, tensor in tensors.items()}, path)
    return path


def model_from(tensors, dtype=torch.float32, backend="torch", device="cpu", dropout=0.0):
    """A model of these tensors in which everything trains."""
    shape = ModelShape.from_tensors({name: tensor.shape for name, tensor in tensors.items()})
    stored = torch.promote_types(dtype, torch.float32)
    model = RWKV(shape, dtype, backend, dropout)
    model.load_state_dict(
        {name: tensor.to(device, stored, copy=True) for name, tensor in tensors.items()},
        assign=True,
    )
    return model


def tiny_model(version, seed=0, dtype=torch.float32, **sizes):
    return model_from(random_tensors(tiny_shape(version, **sizes), seed), dtype)


def random_tokens(rows, length, vocab_size=256, seed=0):
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))

"""Telling one set of weights from another without reading it all."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

_RUNS, _RUN_LENGTH = 4, 8192


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A hash of every name and shape, all of each small tensor and four stretches of a large one.

    It reads a few percent of a model. The file's format, order and a wider dtype do not change it.
    """
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        values = tensor.detach().reshape(-1)
        if len(values) > _RUNS * _RUN_LENGTH:
            step = (len(values) - _RUN_LENGTH) // (_RUNS - 1)
            values = values.unfold(0, _RUN_LENGTH, step)[:_RUNS]
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(values.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()[:32]

"""Predict a run's GPU memory without a GPU, and choose how many blocks to recompute."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.plan import ModelPlan
from rwkv_peft.training.hardware import Hardware

_log = logging.getLogger(__name__)

GIB = 2**30
# What the CUDA context takes beside torch's allocator.
CONTEXT_BYTES = GIB // 2


def usable_memory(card_bytes: float) -> float:
    """The part of a card that torch's allocator can have."""
    return card_bytes - CONTEXT_BYTES


@dataclass(frozen=True)
class MemoryPlan:
    recomputed_blocks: int
    total: int
    description: str


def plan_memory(
    plan: ModelPlan, settings: TrainSettings, hardware: Hardware, largest_batch: tuple[int, int]
) -> MemoryPlan:
    recomputed = plan.shape.n_layer if settings.hardware.grad_cp == "1" else 0
    return MemoryPlan(recomputed, 0, "not predicted yet")


@contextmanager
def explain_out_of_memory(memory: MemoryPlan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU ran out of memory. Use --grad_cp 1.") from error

"""What a MEFT run asks of the machine, checked before anything is loaded."""

import math

import psutil
import torch

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.meft import check_mergeable, table_shapes
from rwkv_peft.models.meft import Meft
from rwkv_peft.training.hardware import Hardware


def table_bytes(meft: Meft, width: int, dtype: torch.dtype, pinned: bool = False) -> int:
    """Of masters, gradients, moments and working copies. Pinned blocks come in powers of two."""
    counts = [math.prod(dims) for dims in table_shapes(meft, width).values()]
    if pinned:
        counts = [1 << (count - 1).bit_length() for count in counts]
    return sum(counts) * (16 + (dtype != torch.float32) * dtype.itemsize)


def check_meft(meft: Meft, width: int, settings: TrainSettings, hardware: Hardware) -> None:
    if settings.run.merge:
        check_mergeable(meft)
    if not meft.on_host and hardware.device_type == "cuda":
        return
    needed = table_bytes(meft, width, hardware.dtype, pinned=hardware.device_type == "cuda")
    available = psutil.virtual_memory().available
    if needed > available:
        raise UserError(
            f"MEFT keeps {needed / 2**30:.1f} GiB in host memory, and {available / 2**30:.1f} GiB "
            "are free. Lower --meft_neurons, or choose fewer --meft_layers."
        )

"""From the flags of eval, generate and chat to a model on its device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.config.hardware import HardwareSettings
from rwkv_peft.config.method import AdapterSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.load import load_for_inference
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.backend import choose_backend
from rwkv_peft.ops.device import DTYPES, choose_device_type, choose_precision

logger = logging.getLogger(__name__)


@contextmanager
def loaded(base: ModelFile, adapter: AdapterSettings, hardware: HardwareSettings) -> Iterator[RWKV]:
    """The model for the length of the block, in which running out of GPU memory is explained."""
    device = torch.device(choose_device_type(hardware.accelerator))
    precision = choose_precision(hardware.precision, device.type)
    dtype, shape = DTYPES[precision], base.shape
    backend = choose_backend(hardware.op, device, dtype, shape.major, shape.head_size)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        model = load_for_inference(base, adapter, device, dtype, backend)
        logger.info(
            "RWKV-%s%s, on the %s in %s.",
            shape.version,
            f" with {adapter.adapter}" if adapter.adapter else "",
            "GPU" if device.type == "cuda" else "CPU",
            precision,
        )
        yield model
    except torch.OutOfMemoryError:
        raise UserError(
            "The model does not fit in the GPU's free memory. Close other programs that use the "
            "card, add --quant int8 or --quant nf4, or use --accelerator cpu."
        ) from None


@contextmanager
def only_decoding(model: RWKV) -> Iterator[None]:
    """Speeds up single tokens on the CPU in fp32, for a model that will never train.

    Its dense matrices are stored by columns from then on, with the same values.
    """
    if model.device.type != "cpu" or model.dtype != torch.float32:
        yield
        return
    dense = [layer.weight for layer in model.linears().values() if layer.format is None]
    for weight in (*dense, model.head.weight):
        weight.data = weight.data.t().contiguous().t()
    with torch.inference_mode():
        yield

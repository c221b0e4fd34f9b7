"""Resolve --accelerator and --precision."""

import torch

from rwkv_peft.errors import UserError

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


def choose_device_type(accelerator: str) -> str:
    if accelerator != "cpu" and torch.cuda.is_available():
        return "cuda"
    if accelerator in ("auto", "cpu"):
        return "cpu"
    cause = "no NVIDIA GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
    raise UserError(
        f"--accelerator is {accelerator}, but {cause}. "
        "Run `rwkv-peft doctor` to see what is missing, or use --accelerator cpu."
    )


def choose_precision(requested: str, device_type: str) -> str:
    if device_type == "cpu":
        return "fp32" if requested == "auto" else requested
    has_bf16 = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] >= 8
    if requested == "bf16" and not has_bf16:
        raise UserError(
            f"The {torch.cuda.get_device_name()} cannot compute in bf16. Use --precision fp16."
        )
    if requested == "auto":
        return "bf16" if has_bf16 else "fp16"
    return requested

"""Settings for where and how a step runs."""

from dataclasses import dataclass

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError

STRATEGIES = (
    "auto",
    "ddp",
    "deepspeed_stage_1",
    "deepspeed_stage_2",
    "deepspeed_stage_3",
    "deepspeed_stage_2_offload",
    "deepspeed_stage_3_offload",
)


@dataclass(frozen=True)
class HardwareSettings:
    """Devices, speed and memory"""

    accelerator: str = setting(
        "auto", "auto takes the GPU if there is one.", choices=("auto", "gpu", "cuda", "cpu")
    )
    devices: int | None = setting(
        None,
        "GPUs, or CPU processes, on each machine. Default: 1, or as torchrun or srun started.",
        minimum=1,
    )
    num_nodes: int | None = setting(
        None, "Machines. Default: 1, or as torchrun or srun started.", minimum=1
    )
    strategy: str = setting(
        "auto", "How devices share the work. auto is ddp on several devices.", choices=STRATEGIES
    )
    precision: str = setting(
        "auto",
        "Type of frozen weights and activations; what trains is always fp32. "
        "auto: bf16 on GPUs that have it, fp16 on older ones, fp32 on CPU.",
        choices=("auto", "bf16", "fp16", "tf32", "fp32"),
    )
    op: str = setting(
        "auto", "Implementation of the operators.", choices=("auto", "triton", "cuda", "torch")
    )
    grad_cp: str = setting(
        "auto",
        "0 keeps all activations, 1 uses the least memory (to within 4%), "
        "auto recomputes only enough to fit.",
        choices=("auto", "0", "1"),
    )
    gpu_memory: float | None = setting(
        None, "Plan for a card of this many GiB, and hold the run to it.", minimum=1
    )
    ds_bucket_mb: int = setting(200, "Size of DeepSpeed's communication buckets, in MB.", minimum=1)
    cuda_graph: bool = setting(True, "Replay the forward and backward pass as a CUDA graph.")
    long_context: bool = setting(
        False, "Run each sample in chunks, so that GPU memory does not grow with --ctx_len."
    )
    chunk_ctx: int = setting(512, "Tokens in a chunk of long context.", minimum=1)
    truncate_grad: bool = setting(
        False, "Stop the gradient between chunks of long context: faster, but not exact."
    )

    def __post_init__(self) -> None:
        if self.truncate_grad and not self.long_context:
            raise UserError(
                "--truncate_grad acts between the chunks of long context. "
                "Add --train_type infctx, or leave it out."
            )

"""Predict a run's GPU memory without a GPU, and choose how many blocks to recompute."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.meft import is_table
from rwkv_peft.methods.plan import ModelPlan
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.host_rows import GRADIENTS_IN_FLIGHT
from rwkv_peft.training import long_context
from rwkv_peft.training.activations import Activations, measure_activations
from rwkv_peft.training.flat import Layout
from rwkv_peft.training.hardware import Hardware
from rwkv_peft.training.host_memory import table_bytes

GIB = 2**30
# The CUDA context, which is outside torch's allocator and outside every figure here.
_CONTEXT_BYTES = GIB // 2
# cuBLAS's workspaces and the allocator's partly filled pages.
_FIXED_BYTES = GIB // 10
# Freed blocks do not always fit the next tensor.
_FRAGMENTATION = 1.05
# How far off a prediction may be. Within it a run is tried, and half of it is kept spare.
_ERROR = 0.1
# For a batch of this many tokens, --grad_cp 1 spares the last block, and so keeps the working
# copies, if that multiplies the memory by less than this. Small batches are there to save memory.
_LARGE_BATCH, _LEAN = 4096, 1.04
# The inputs, outputs and temporaries of the graphs that pass a state and its gradient along.
_STATES_IN_FLIGHT = 10


def usable_memory(card_bytes: float) -> float:
    """The part of a card that torch's allocator can have."""
    return card_bytes - _CONTEXT_BYTES


class Usage(NamedTuple):
    """Bytes on one card. `trained` counts masters, gradients, moments and working copies."""

    frozen: int
    trained: int
    work: int


@dataclass(frozen=True)
class Workload:
    """A run, as far as its memory goes. `batch` is the largest `(rows, length)`."""

    model: ModelPlan
    settings: TrainSettings
    hardware: Hardware
    batch: tuple[int, int]
    changes: Mapping[str, object] = field(default_factory=dict)  # from the flags as given

    def _skeleton(self) -> RWKV:
        """With LISA's worst draw: the last layers, which are the last to be recomputed."""
        lisa, layers = self.model.lisa, self.model.shape.n_layer
        layout = self.model.layout_for(range(layers - lisa.layers, layers) if lisa else ())
        return layout.skeleton(self.hardware.dtype, self.hardware.backend)

    @cached_property
    def _whole(self) -> RWKV:
        return self._skeleton()

    @cached_property
    def _activations(self) -> Activations:
        rows, length = self.batch
        if self.settings.hardware.long_context:
            length = long_context.chunk_length(self.settings)
        return measure_activations(self._skeleton(), rows, length)

    @cached_property
    def frozen_bytes(self) -> int:
        frozen = [p for p in self._whole.parameters() if not p.requires_grad]
        return sum(tensor.nbytes for tensor in (*frozen, *self._whole.buffers()))

    @cached_property
    def master_bytes(self) -> int:
        return sum(p.nbytes for p in self._whole.parameters() if p.requires_grad)

    def usage(self, recomputed_blocks: int) -> Usage:
        work = self._activations.peak(recomputed_blocks) + self._state_bytes()
        work = int(work * _FRAGMENTATION) + _FIXED_BYTES
        if self.hardware.zero_stage:
            return self._zero_usage(work)
        layout = Layout.of(self._whole, self.settings, recomputed_blocks)
        trained = (item for item in self._whole.named_parameters() if item[1].requires_grad)
        flat = sum(layout.bytes_of(name, p) for name, p in trained if not is_table(name))
        return Usage(self.frozen_bytes, flat + self._meft_bytes(), work)

    def _meft_bytes(self) -> int:
        meft, width = self.model.layout.meft, self.model.shape.n_embd
        if meft is None:
            return 0
        held = 0 if meft.on_host else table_bytes(meft, width, self.hardware.dtype)
        return held + GRADIENTS_IN_FLIGHT * 4 * meft.neurons * width

    def _state_bytes(self) -> int:
        if not self.settings.hardware.long_context:
            return 0
        shape = self.model.shape
        kept = min(
            long_context.boundary_bytes(shape, self.settings), long_context.DEVICE_STATE_BYTES
        )
        return kept + _STATES_IN_FLIGHT * long_context.state_bytes(shape, self.batch[0])

    def _zero_usage(self, work: int) -> Usage:
        stage, ranks, masters = (
            self.hardware.zero_stage,
            self.hardware.world_size,
            self.master_bytes,
        )
        # Each rank's share of a second copy of the weights, of the gradient and of both moments.
        shares = 0 if self.hardware.offload else 4 * masters // ranks
        largest = max(p.nbytes for p in self._whole.parameters())
        work += 2 * min(self.settings.hardware.ds_bucket_mb * 10**6, masters) + min(
            largest, masters
        )
        if stage < 3:
            return Usage(self.frozen_bytes, shares + masters * (2 if stage == 1 else 1), work)
        work += largest + 2 * sum(p.nbytes for p in self._whole.blocks[0].parameters())
        if self.hardware.offload:
            return Usage(0, 0, work)
        return Usage(self.frozen_bytes // ranks, shares + masters // ranks, work)

    def lean_blocks(self, limit: float | None) -> int:
        """How many blocks --grad_cp 1 recomputes within `limit` bytes."""
        layers = self.model.shape.n_layer
        sparing = sum(self.usage(layers - 1))
        nearly_free = sparing < _LEAN * sum(self.usage(layers)) and _fits(sparing, limit)
        return layers - (nearly_free and self.batch[0] * self.batch[1] >= _LARGE_BATCH)

    def least(self, limit: float | None) -> int:
        """Bytes with --grad_cp 1."""
        return sum(self.usage(self.lean_blocks(limit)))

    def changed(self, group: str, **flags: Any) -> "Workload":
        """With other values for some flags of one group of settings."""
        values = replace(getattr(self.settings, group), **flags)
        settings = replace(self.settings, **{group: values})
        return replace(self, settings=settings, changes={**self.changes, **flags})

    def shrunk(self, limit: float) -> "Workload | None":
        """The nearest variant that fits `limit` bytes when every block is recomputed."""
        usage = self.usage(self.model.shape.n_layer)
        if _fits(sum(usage), limit):
            return self
        # Less work leaves the training as it is, so it comes first if it can be enough.
        work, weights = [_smaller_batch, _shorter_chunks], [_eight_bit_moments, _quantized]
        enough = _fits(usage.frozen + usage.trained + _FIXED_BYTES, limit)
        variants = (change(self) for change in (work + weights if enough else weights))
        smaller = next(filter(None, variants), None)
        return smaller and smaller.shrunk(limit)


def _smaller_batch(load: Workload) -> Workload | None:
    """Accumulation keeps the update the same."""
    run, (rows, length) = load.settings.run, load.batch
    if run.micro_bsz == 1:
        return None
    parts = next(n for n in range(2, run.micro_bsz + 1) if run.micro_bsz % n == 0)
    flags = {
        "micro_bsz": run.micro_bsz // parts,
        "accumulate_grad_batches": run.accumulate_grad_batches * parts,
    }
    if run.epoch_steps:
        flags["epoch_steps"] = run.epoch_steps * parts
    packed = 1, max(length // parts, min(length, load.settings.data.ctx_len))
    batch = packed if rows == 1 else (flags["micro_bsz"], length)
    return replace(load.changed("run", **flags), batch=batch)


def _shorter_chunks(load: Workload) -> Workload | None:
    flags = load.settings.hardware
    length = flags.chunk_ctx if flags.long_context else load.batch[1]
    chunk = next((size for size in (2048, 512) if 2 * size < length), None)
    return load.changed("hardware", long_context=True, chunk_ctx=chunk) if chunk else None


def _eight_bit_moments(load: Workload) -> Workload | None:
    worth_it = load.settings.method.trains_weights and load.settings.optimizer.optimizer == "adamw"
    if not worth_it or load.hardware.zero_stage:
        return None
    return load.changed("optimizer", optimizer="adamw8bit")


def _quantized(load: Workload) -> Workload | None:
    plan = load.model
    quant = {"none": "int8", "int8": "nf4", "fp8": "nf4"}.get(plan.layout.quant)
    # An adapter that is being continued belongs to the base format that it was trained on.
    if quant is None or plan.settings.trains_weights or plan.loaded or not plan.base:
        return None
    quantized = replace(plan, layout=replace(plan.layout, quant=quant))
    return replace(load.changed("method", quant=quant), model=quantized)


@dataclass(frozen=True)
class MemoryPlan:
    """`usage` is None on the CPU. `available` is None when there is no card to plan for."""

    workload: Workload
    recomputed_blocks: int
    usage: Usage | None = None
    available: float | None = None

    @property
    def total(self) -> int:
        """What `torch.cuda.max_memory_reserved` should come to."""
        return sum(self.usage or ())

    @property
    def loads_on_host(self) -> bool:
        """ZeRO 3 can train a model that no one card holds."""
        whole = self.workload.frozen_bytes + self.workload.master_bytes
        too_big = self.available is not None and whole > (1 - _ERROR) * self.available
        return self.workload.hardware.zero_stage == 3 and too_big

    @property
    def description(self) -> str:
        layers = self.workload.model.shape.n_layer
        recomputing = f"recomputing {self.recomputed_blocks} of {layers} blocks"
        if self.usage is None:
            return recomputing if self.recomputed_blocks else "keeping all activations"
        room = "" if self.available is None else f" of {self.available / GIB:.1f} free"
        parts = ", ".join(f"{size / GIB:.1f} {name}" for name, size in self.usage._asdict().items())
        if not self.recomputed_blocks:
            recomputing = f"{self.workload.least(self.available) / GIB:.1f} with --grad_cp 1"
        return f"{self.total / GIB:.1f} GiB predicted{room} ({parts}); {recomputing}"

    def advice(self, limit: float) -> str:
        """The flags that would bring the run within `limit` bytes."""
        load = self.workload
        if smaller := load.shrunk(limit):
            recompute = {} if load.settings.hardware.grad_cp == "1" else {"grad_cp": 1}
            flags = {**recompute, **smaller.changes}
            words = " ".join(f"--{name} {value}" for name, value in flags.items())
            return f"With {words} it should take {smaller.least(limit) / GIB:.1f} GiB."
        if meft := load.model.layout.meft:
            return "Lower --meft_neurons." if meft.on_host else "Leave --meft_on_gpu out."
        if load.settings.method.trains_weights:
            return "Train an adapter (--lora), or try --strategy deepspeed_stage_3_offload."
        return "Use a smaller model or --lora_r, or try --strategy deepspeed_stage_3_offload."


def _fits(predicted: int, limit: float | None) -> bool:
    return limit is None or predicted * (1 + _ERROR / 2) <= limit


def plan_memory(
    plan: ModelPlan, settings: TrainSettings, hardware: Hardware, largest_batch: tuple[int, int]
) -> MemoryPlan:
    """Recompute as few blocks as fit. Refuses a run that clearly cannot fit."""
    load, layers = Workload(plan, settings, hardware, largest_batch), plan.shape.n_layer
    choices = {"0": [0], "1": [layers], "auto": range(layers + 1)}[settings.hardware.grad_cp]
    if hardware.device_type == "cpu":
        return MemoryPlan(load, choices[0])
    available = _available(settings)
    if settings.hardware.grad_cp == "1":
        choices = [load.lean_blocks(available)]
    fitting = (n for n in choices if _fits(sum(load.usage(n)), available))
    recomputed = next(fitting, choices[-1])
    memory = MemoryPlan(load, recomputed, load.usage(recomputed), available)
    if available is not None and memory.total * (1 - _ERROR) > available:
        raise UserError(
            f"This run needs about {memory.total / GIB:.1f} GiB of GPU memory, and "
            f"{available / GIB:.1f} GiB are free. {memory.advice(available)}"
        )
    return memory


def _available(settings: TrainSettings) -> float | None:
    """A dry run with --gpu_memory plans for that card, even a larger one than is here."""
    limits = []
    if settings.hardware.gpu_memory is not None:
        limits.append(usable_memory(settings.hardware.gpu_memory * GIB))
    if torch.cuda.is_available() and not (limits and settings.run.dry_run):
        limits.append(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    return min(limits, default=None)


@contextmanager
def explain_out_of_memory(memory: MemoryPlan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if memory.available is None:
            raise
        # The prediction was too low, or another program has come since: ask for clearly less.
        limit = min(memory.available, memory.total * (1 - _ERROR))
        raise UserError(
            f"The GPU ran out of memory; {memory.total / GIB:.1f} GiB were predicted. "
            f"Close other programs that use it, or ask for less. {memory.advice(limit)}"
        ) from error

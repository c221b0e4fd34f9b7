"""Building the model that a plan describes, and saving what it learns."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rwkv_peft.checkpoints.fingerprint import fingerprint
from rwkv_peft.checkpoints.read import read_tensors
from rwkv_peft.checkpoints.record import AdapterRecord, record_path
from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.methods.layout import check_quant, load_weights, overlay
from rwkv_peft.methods.meft import initial_tables
from rwkv_peft.methods.merging import MergedWeights, write_merged
from rwkv_peft.methods.parts import layer_of, state_names
from rwkv_peft.methods.pissa import START_FILE, Start, compute_start
from rwkv_peft.methods.plan import ModelPlan
from rwkv_peft.methods.saved import SavedAdapter
from rwkv_peft.models.initialise import initial_tensors
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.backend import Backend
from rwkv_peft.paths import INIT_FILE

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    """A model ready to train. `base` holds the weights that it started from, still mapped."""

    model: RWKV
    plan: ModelPlan
    base: Mapping[str, Tensor]
    start: Start | None
    seed: int
    tokenizer: str | None = None  # for the record

    @property
    def description(self) -> str:
        return self.plan.description

    @property
    def switched(self) -> frozenset[str]:
        """The parameters whose `requires_grad` `select` may change."""
        return self.plan.switched

    def select(self, step: int) -> bool:
        """Set what trains in this optimizer step, from 0. True if that is a change."""
        if self.plan.lisa is None:
            return False
        drawn = self.plan.lisa.draw(self.seed, step)
        changed = False
        for name in self.switched:
            parameter = self._switched_parameters[name]
            if parameter.requires_grad != (layer_of(name) in drawn):
                parameter.requires_grad_(not parameter.requires_grad)
                changed = True
        return changed

    @cached_property
    def _switched_parameters(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if name in self.switched}

    def trained(self) -> dict[str, Tensor]:
        """Every tensor that ever trains, as the model now holds it."""
        names = self.plan.layout.trained
        return {name: p.detach() for name, p in self.model.named_parameters() if name in names}

    def save(self, path: Path, tensors: Mapping[str, Tensor] | None = None) -> None:
        """Write a checkpoint and its record. `tensors` stands in for `trained()`.

        Adapters and states are written in fp32. A whole model is written like a merged one.
        """
        tensors = self.trained() if tensors is None else tensors
        is_new = not record_path(path).exists()
        # The record goes first, so that a checkpoint is never without it.
        self.record.write(path)
        try:
            self._write(path, tensors)
        except BaseException:
            if is_new:
                record_path(path).unlink(missing_ok=True)
            raise

    def _write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        if self.plan.settings.trains_weights:
            changed = {n: t for n, t in tensors.items() if not self._is_untouched(n, t)}
            weights = MergedWeights(self.base, SavedAdapter(self.plan.method, changed))
            exact = torch.float32 if self.model.dtype == torch.float32 else None
            if note := write_merged(path, weights, exact):
                _log.info("Wrote %s. %s", path.name, note)
        else:
            kept = self.plan.loaded.tensors if self.plan.loaded else {}
            exact_tensors = ((n, t.float()) for n, t in {**kept, **tensors}.items())
            write_tensors(path, exact_tensors, root=self.record.stamp)

    def _is_untouched(self, name: str, tensor: Tensor) -> bool:
        """A layer that LISA never drew is held rounded, and the base has it exactly."""
        rounded = name in self.switched and tensor.dtype != torch.float32
        return rounded and torch.equal(tensor.cpu(), self.base[name].to("cpu", tensor.dtype))

    def save_initial(self, folder: Path) -> None:
        """Write what an adapter will need beside it: a new model, and PiSSA's starting point."""
        contents = {INIT_FILE: self.base, START_FILE: self.start.tensors if self.start else {}}
        for path in self.plan.initial_files(folder):
            write_tensors(path, contents[path.name].items())

    def base_path(self, folder: Path) -> Path:
        """The file that the checkpoints in `folder` apply to."""
        return self.plan.base.path if self.plan.base else folder / INIT_FILE

    @cached_property
    def record(self) -> AdapterRecord:
        plan, adapter, meft = self.plan, self.plan.layout.adapter, self.plan.layout.meft
        return AdapterRecord(
            method=plan.method,
            base_model=self.base_path(Path()).name,
            base_fingerprint=plan.base.fingerprint if plan.base else fingerprint(self.base),
            quant=plan.layout.quant,
            state_tune=plan.settings.state_tune,
            lora_r=adapter.rank if adapter else None,
            lora_alpha=plan.lora_alpha,
            start_fingerprint=fingerprint(self.start.tensors) if self.start else None,
            meft_topk=meft.topk if meft else None,
            meft_experts=meft.experts if meft else None,
            tokenizer=self.tokenizer,
        )


def build_model(
    plan: ModelPlan, device: torch.device, dtype: torch.dtype, backend: Backend, seed: int
) -> Tuned:
    """Load, decompose and quantize a tensor at a time. Every rank calls it, with one seed."""
    check_quant(plan.layout.quant, device)
    base = plan.base.tensors if plan.base else _new_weights(plan, seed)
    start = plan.start
    if start is None and plan.method == "pissa" and plan.layout.adapter:
        matrices = ((name, base[f"{name}.weight"].to(device)) for name in plan.layout.adapted)
        start = compute_start(matrices, plan.layout.adapter.rank, plan.settings.svd_niter, seed)
    model = plan.layout_for(plan.lisa.draw(seed, 0) if plan.lisa else ()).skeleton(dtype, backend)
    added = start.adapter_tensors() if start else _new_adapters(plan, model, seed)
    if plan.layout.states and not plan.shape.has_time_state:
        for name in state_names(plan.shape.n_layer):
            added[name] = torch.zeros(model.get_parameter(name).shape)
    loaded = plan.loaded.tensors if plan.loaded else {}
    load_weights(model, overlay(loaded, added, base), start, device)
    return Tuned(model, plan, base, start, seed)


def _new_weights(plan: ModelPlan, seed: int) -> dict[str, Tensor]:
    """A new model's weights, mapped from a nameless file so that they take no anonymous memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, INIT_FILE)
        write_tensors(path, initial_tensors(plan.shape, seed), durable=False)
        return read_tensors(path)


def _new_adapters(plan: ModelPlan, model: RWKV, seed: int) -> dict[str, Tensor]:
    """Drawn on the host, so that every rank and device starts alike."""
    if plan.layout.meft:
        return initial_tables(plan.layout.meft, plan.shape.n_embd, seed)
    if plan.layout.adapter is None:
        return {}
    generator = torch.Generator().manual_seed(seed)
    layers = model.linears()
    tensors: dict[str, Tensor] = {}
    for name in plan.layout.adapted:
        layer = layers[name]
        initial = plan.layout.adapter.initial(layer.out_features, layer.in_features, generator)
        tensors |= {f"{name}.{key}": tensor for key, tensor in initial.items()}
    return tensors

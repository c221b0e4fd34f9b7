"""DeepSpeed ZeRO through Lightning. It is imported only when a run asks for it.

The engine runs in its fp32 mode, so it casts nothing: it shards, and reduces gradients. Clipping,
loss scaling and AdamW stay ours, so every strategy computes the same update and builds nothing.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.deepspeed import DeepSpeedStrategy
from torch import Tensor, nn

from rwkv_peft.models.block import Block
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.adamw import AdamBuffers, adamw_
from rwkv_peft.ops.targets import IGNORED
from rwkv_peft.training.groups import Group, Grouping
from rwkv_peft.training.guard import Totals, Verdict
from rwkv_peft.training.hardware import Hardware
from rwkv_peft.training.module import RWKVModule
from rwkv_peft.training.optimizer import ALWAYS
from rwkv_peft.training.strategies import Placement

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _AnyDeviceStrategy(DeepSpeedStrategy):
    """Lightning's strategy without its refusal of CPU ranks, which DeepSpeed itself accepts."""

    def setup_environment(self) -> None:
        assert self.parallel_devices is not None
        kind, count = self.root_device.type, len(self.parallel_devices)
        self.parallel_devices = [torch.device(kind, index) for index in range(count)]
        DDPStrategy.setup_environment(self)


def zero_strategy(hardware: Hardware) -> DeepSpeedStrategy:
    if hardware.device_type == "cpu":
        deepspeed.accelerator.set_accelerator(
            deepspeed.accelerator.cpu_accelerator.CPU_Accelerator()
        )
    warnings.filterwarnings("ignore", ".*is deprecated", FutureWarning, r"torch\.distributed\.")
    # Otherwise it would probe for compilers, and build an operator for CPU ranks.
    deepspeed.ops.__compatible_ops__ = {}
    return _AnyDeviceStrategy(config=zero_config(hardware), logging_level=logging.ERROR)


def zero_config(hardware: Hardware) -> dict[str, Any]:
    bucket = hardware.settings.ds_bucket_mb * 10**6 // 4
    zero: dict[str, Any] = {
        "stage": hardware.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "overlap_comm": False,
    }
    if hardware.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if hardware.zero_stage == 3:
        # By default a billion parameters stay gathered, which is most of a small model.
        zero |= {"stage3_max_live_parameters": 2 * bucket, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_prefetch_bucket_size": bucket}
        if hardware.offload:
            zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


class _ShardOptimizer(torch.optim.Optimizer):
    """DeepSpeed puts this rank's flat fp32 shards into the groups, and calls `step` for each."""

    def __init__(
        self, groups: list[dict[str, Any]], update: Callable[[AdamBuffers, Group], None]
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._update = update

    def make_moments(self) -> None:
        for group in self.param_groups:
            for shard in group["params"]:
                for moment in _MOMENTS:
                    if moment not in self.state[shard]:
                        self.state[shard][moment] = torch.zeros_like(shard)

    def step(self, closure: Any = None) -> Any:
        self.make_moments()
        for group in self.param_groups:
            for shard in group["params"]:
                moments = (self.state[shard][moment] for moment in _MOMENTS)
                self._update(AdamBuffers(shard.detach(), shard.grad, *moments), group["group"])


def _shard_weights(model: RWKV, strategy: DeepSpeedStrategy, placement: Placement) -> None:
    """One tensor at a time, so that a model loaded on the host never is on one card whole."""
    # Operators read the parameters of a block's children without calling them.
    fragments.set_z3_leaf_modules(model, [Block])
    # DeepSpeed takes the gradient of a block's input as the sign that its backward is over.
    model.emb.register_forward_hook(lambda _, __, output: output.requires_grad_())
    keep_on = "cpu" if placement.hardware.offload else None
    deepspeed.zero.Init(module=model, config_dict_or_path=strategy.config, remote_device=keep_on)
    for layer in model.linears().values():
        if layer.scales is not None:
            layer.scales = layer.scales.to(placement.device)


class ZeroAdamW:
    """An `Updater` whose gradients, moments and, in stage 3, weights are shared out over ranks."""

    def __init__(self, module: RWKVModule, grouping: Grouping, placement: Placement) -> None:
        self._grouping = grouping
        self._placement = placement
        self._trained = {n: p for n, p in module.model.named_parameters() if p.requires_grad}
        self._steps = torch.zeros(1, dtype=torch.int64, device=placement.device)
        self._head = module.model.head
        strategy = placement.fabric.strategy
        assert isinstance(strategy, DeepSpeedStrategy)
        # Groups depend on shapes, which sharding takes away.
        optimizer = _ShardOptimizer(grouping.parameter_groups(module.model), self._update_shard)
        if placement.hardware.zero_stage == 3:
            _shard_weights(module.model, strategy, placement)
        # Not `fabric.setup`: its precision plugin would cast the whole model to one dtype.
        self._engine: Any = strategy.setup_module_and_optimizers(module, [optimizer])[0]
        self.module: nn.Module = self._engine
        # Stages 1 and 2 look for every group's moments once, after the first group's first step.
        optimizer.make_moments()
        self._idle_step()

    def _idle_step(self) -> None:
        """Changes no value, but makes the moments and copies the masters into the model."""
        tokens = torch.zeros(1, 64, dtype=torch.int64, device=self._placement.device)
        zero = torch.zeros((), device=tokens.device)
        self.backward(self.module(tokens, torch.full_like(tokens, IGNORED), zero)[0])
        self.update(Totals(loss=zero, counted=zero, scale=zero + 1), 0.0, 0.0)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def update(self, totals: Totals, lr: float, weight_decay: float) -> Verdict:
        self._pending = totals, lr, weight_decay
        self._engine.step()
        verdict = self._judge(totals)
        self._steps += verdict.apply
        return verdict

    def _judge(self, totals: Totals) -> Verdict:
        """The engine averages over ranks, and skips by itself when its norm is not finite."""
        zero, ranks = self._engine.optimizer, self._placement.world_size
        norm = float("inf") if zero.overflow else float(zero._global_grad_norm) * ranks
        verdict = totals.judge(
            torch.full_like(totals.loss, norm), self._grouping.settings.grad_clip
        )
        return verdict._replace(grad_factor=verdict.grad_factor * ranks)

    def _update_shard(self, buffers: AdamBuffers, group: Group) -> None:
        totals, lr, weight_decay = self._pending
        controls = self._judge(totals).controls(self._steps[0] + 1, self._grouping.settings)
        shard = buffers.weight
        backend = self._placement.hardware.backend if shard.is_cuda else "torch"
        rates = self._grouping.rates(group, lr, weight_decay)
        adamw_(buffers, rates, controls.to(shard.device), backend)

    def follow_selection(self) -> None:
        raise AssertionError("choose_hardware refuses LISA under ZeRO")

    def _collect(self, field: str) -> dict[str, Tensor]:
        """One tensor at a time, into rank 0's host memory."""
        collected = {}
        for name, parameter in self._trained.items():
            if field == "weight":
                whole = fragments.safe_get_full_fp32_param(parameter)
            else:
                whole = fragments.safe_get_full_optimizer_state(parameter, field)
            if self._placement.rank == 0:
                collected[name] = whole.detach().to("cpu", copy=True)
        return collected

    def trained(self) -> dict[str, Tensor]:
        return self._collect("weight")

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"steps/{ALWAYS}": self._steps}
        for field in ("weight", *_MOMENTS):
            state |= {f"{field}/{name}": whole for name, whole in self._collect(field).items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps.copy_(state[f"steps/{ALWAYS}"])
        for name, parameter in self._trained.items():
            fragments.safe_set_full_fp32_param(parameter, state[f"weight/{name}"])
            for moment in _MOMENTS:
                fragments.safe_set_full_optimizer_state(
                    parameter, state[f"{moment}/{name}"], moment
                )
        self._idle_step()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`RWKV.logits` reads the head without calling it, so it must stay gathered."""
        if self._placement.hardware.zero_stage < 3:
            yield
            return
        weight: Any = self._head.weight
        with (
            deepspeed.zero.GatheredParameters(weight),
            self._head.register_forward_hook(lambda *_: weight.all_gather()),
        ):
            yield

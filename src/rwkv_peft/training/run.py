"""`rwkv-peft train` from start to end: check, prepare, loop, finish.

plan = plan_run(settings)        checks everything; loads and writes nothing
with prepared(plan) as loop:     starts the ranks, loads the model, takes the folder
    loop.run()
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from rwkv_peft.checkpoints.record import AdapterRecord
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.pissa import START_FILE
from rwkv_peft.paths import INIT_FILE
from rwkv_peft.terminal import printable
from rwkv_peft.training.memory import MemoryPlan, explain_out_of_memory, plan_memory
from rwkv_peft.training.new_model import write_new_model
from rwkv_peft.training.plan import RunPlan, plan_run, with_seed
from rwkv_peft.training.resume import Origin
from rwkv_peft.training.summary import cautions, summary

if TYPE_CHECKING:
    from rwkv_peft.training.loop import Loop

logger = logging.getLogger(__name__)


def train(settings: TrainSettings) -> None:
    """The whole command. A stop by a signal raises SystemExit, once the state is safe."""
    if settings.run.my_pile_stage == 1:
        write_new_model(settings)
        return
    plan = plan_run(settings)
    if settings.run.dry_run:
        plan, memory = _fitted(plan, plan.start.origin)
        print(printable("\n".join([summary(plan, memory), *cautions(plan, memory)])))
        logger.info("Everything checks out. Leave --dry_run out to train.")
        return
    with prepared(plan) as loop:
        from rwkv_peft.training.ending import finish

        loop.run()
        finish(loop)


@contextmanager
def prepared(plan: RunPlan) -> Iterator["Loop"]:
    """The loop, ready for its next step. The folder is locked until the block ends."""
    # These bring in Lightning, which takes seconds: no refusal should wait for it.
    from rwkv_peft.methods.build import build_model
    from rwkv_peft.training.loop import Loop
    from rwkv_peft.training.ranks import Ranks
    from rwkv_peft.training.reports import Reports
    from rwkv_peft.training.saving import Saver, set_up_folder
    from rwkv_peft.training.step import Stepper
    from rwkv_peft.training.strategies import launch

    hardware = plan.hardware
    placement = launch(hardware)
    ranks = Ranks(placement.rank, placement.world_size)
    with closing(ranks), ExitStack() as stack:
        # Each rank has drawn a seed of its own.
        plan, memory = _fitted(plan, ranks.on_first(lambda: plan.start.origin))
        seed = plan.start.origin.seed
        stack.enter_context(explain_out_of_memory(memory))
        ranks.on_first(lambda: stack.enter_context(plan.folder.held()))
        reports = None
        if ranks.rank == 0:
            logger.info("%s", summary(plan, memory))
            for caution in cautions(plan, memory):
                logger.warning("%s", caution)
            reports = stack.enter_context(Reports(plan))
        device = torch.device("cpu") if memory.loads_on_host else placement.device
        tuned = build_model(plan.model, device, hardware.dtype, hardware.backend, seed)
        tuned = replace(tuned, tokenizer=plan.data.vocabulary.recorded_name)
        plan = _started_from(plan, tuned.record)
        tuned.model.recomputed_blocks = memory.recomputed_blocks
        stepper = Stepper(tuned, placement, plan.settings, seed)
        if plan.start.tensors:
            stepper.load_state_dict(plan.start.tensors)
            plan.start.tensors.clear()  # Or the map would hold the file's space once it is deleted.
        ranks.on_first(lambda: set_up_folder(plan, tuned))
        yield Loop(
            Saver(plan, tuned, stepper, ranks, plan.start.position), placement.device, reports
        )


def _started_from(plan: RunPlan, record: AdapterRecord) -> RunPlan:
    """A new model and PiSSA's starting point are known only once they are made or loaded."""
    origin, initial = plan.start.origin, f"{record.base_fingerprint} {record.start_fingerprint}"
    if plan.start.position.step and origin.initial != initial:
        raise UserError(
            f"The run's {INIT_FILE} or {START_FILE} is missing from {plan.folder.path}, or is "
            "another run's. Put back the one that it started from."
        )
    return replace(plan, start=replace(plan.start, origin=replace(origin, initial=initial)))


def _fitted(plan: RunPlan, origin: Origin) -> tuple[RunPlan, MemoryPlan]:
    """The seed gives the run's batches, and the largest of them its memory."""
    samples = plan.data.train.planned(origin.seed, plan.schedule.all_micro_batches())
    plan = replace(
        plan,
        settings=with_seed(plan.settings, origin.seed),
        data=replace(plan.data, train=samples),
        start=replace(plan.start, origin=origin),
    )
    return plan, plan_memory(plan.model, plan.settings, plan.hardware, samples.largest_batch)

"""After the loop: the plot, the merged model, and what to do next."""

import logging
from dataclasses import replace

from rwkv_peft.config.method import AdapterSettings, MergeSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.merging import merge
from rwkv_peft.paths import METRICS
from rwkv_peft.training.folder import FINAL, LAST_GOOD, MERGED
from rwkv_peft.training.loop import Loop
from rwkv_peft.training.plot import PLOT, Curves, draw
from rwkv_peft.training.summary import closing_words

logger = logging.getLogger(__name__)


def finish(loop: Loop) -> None:
    """Raises if the run stopped early. No rank does so before the first has written everything."""
    saver, folder = loop.saver, loop.plan.folder.path
    saver.ranks.on_first(lambda: draw({folder.name: Curves.read(folder / METRICS)}, folder / PLOT))
    if loop.health.failed:
        saver.weights(LAST_GOOD)
        raise UserError(
            f"Stopped after step {loop.position.step}: several steps in a row had a loss or "
            "gradient that was not finite. None of them changed the weights, which are in "
            f"{folder / LAST_GOOD} and in the resume state. Lower --lr_init, prefer --precision "
            "bf16 to fp16, and check the model with `rwkv-peft eval`. If the data was the cause, "
            "--resume goes on after those batches."
        )
    if loop.data_fault:
        saver.weights(LAST_GOOD)
        raise UserError(
            f"{loop.data_fault} The run stopped before that batch, after step {loop.position.step}."
            f" Its weights are in {folder / LAST_GOOD} and in the resume state."
        )
    if loop.exit_status:
        logger.info(
            "Stopped after step %d of %d, with the state saved. To continue, add --resume to the "
            "same command.",
            loop.position.step,
            loop.plan.schedule.steps,
        )
        raise SystemExit(loop.exit_status)
    if loop.plan.schedule.steps == 0:
        # A stage whose tokens the folder's earlier epochs have covered already.
        saver.checkpoint(FINAL, None)
    saver.prune()
    saver.ranks.on_first(lambda: _conclude(loop))


def _conclude(loop: Loop) -> None:
    plan, position = loop.plan, loop.position
    folder = plan.folder.path
    base = None if plan.settings.method.trains_weights else loop.saver.tuned.base_path(folder)
    merged = folder / MERGED if plan.settings.run.merge and base else None
    if merged:
        adapter = AdapterSettings(adapter=str(folder / position.last))
        merge(MergeSettings(base_model=str(base), output=str(merged)), adapter)
    saved = position.checkpoints.items()
    present = {name: loss for name, loss in saved if (folder / name).exists()}
    if present:
        logger.info("%s", closing_words(plan, replace(position, checkpoints=present), base))
    else:
        logger.info("Done. This run's checkpoints are no longer in %s.", folder)

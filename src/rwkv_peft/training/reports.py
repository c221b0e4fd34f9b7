"""Everywhere that a step's figures go: the log files, the trackers and the display."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from rwkv_peft.training.metrics import LogFiles, Row
from rwkv_peft.training.plan import RunPlan
from rwkv_peft.training.progress import Progress
from rwkv_peft.training.trackers import Trackers

logger = logging.getLogger(__name__)


class Reports:
    """Only rank 0 has one."""

    def __init__(self, plan: RunPlan) -> None:
        self.files = LogFiles(plan.folder.path)
        self._plan = plan
        self._progress: Progress | None = None
        origin, done = plan.start.origin, plan.start.position.step
        first = origin.logged_steps + done + 1 if done else 0
        self._trackers = Trackers(plan.settings.run, plan.folder.path, origin.run_id, first)
        self._trackers.log_settings(plan.settings.flat())

    def __enter__(self) -> "Reports":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._trackers.close(succeeded=kind is None)

    def add(self, row: Row) -> None:
        self.files.add_step(row)
        self._trackers.log(row)
        if self._progress is not None:
            self._progress.show(row)
        if "val_loss" in row:
            logger.info(
                "Validation %s: loss %.4f, perplexity %.2f, accuracy %.1f%%",
                f"at step {row['step']}" if "loss" in row else "before training",
                row["val_loss"],
                row["val_perplexity"],
                100 * row["val_accuracy"],
            )
        if "sample" in row:
            # Indented, so that no line of the model's can pass for one of ours.
            text = row["sample"].replace("\n", "\n  | ")
            logger.info("Sample at step %d:\n  | %s", row["step"], text)

    @contextmanager
    def showing(self, done: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self._plan.settings.run.enable_progress_bar:
                progress = Progress(done, self._plan.schedule.steps)
                self._progress = stack.enter_context(closing(progress))
            yield

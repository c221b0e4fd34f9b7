"""Weights & Biases and TensorBoard, through Lightning's loggers."""

import html
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rwkv_peft.config.run import RunSettings
from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable
from rwkv_peft.training.metrics import Row

if TYPE_CHECKING:
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger


def check_trackers(run: RunSettings) -> None:
    for name, wanted in (("wandb", run.wandb), ("tensorboard", run.tensorboard)):
        if wanted and find_spec(name) is None:
            raise UserError(
                f"--{name} needs the {name} package. Run `pip install {name}`, or leave it out."
            )


class Trackers:
    """Whichever of the two the run asks for. A resumed run carries on under the same `run_id`."""

    def __init__(self, run: RunSettings, folder: Path, run_id: str, first_step: int) -> None:
        self._wandb = _start_wandb(run.wandb, folder, run_id) if run.wandb else None
        self._board = _start_tensorboard(folder, run_id, first_step) if run.tensorboard else None
        self._loggers = [logger for logger in (self._wandb, self._board) if logger is not None]

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        for logger in self._loggers:
            logger.log_hyperparams(dict(settings))

    def log(self, row: Row) -> None:
        numbers = {name: value for name, value in row.items() if name not in ("step", "sample")}
        if row.get("counted_tokens") == 0:
            del numbers["loss"]
        for logger in self._loggers:
            logger.log_metrics(numbers, step=row["step"])
        if "sample" in row:
            self._log_sample(printable(row["sample"]), row["step"])

    def close(self, succeeded: bool) -> None:
        for logger in self._loggers:
            logger.finalize("success" if succeeded else "failed")
        if self._wandb is not None:
            self._wandb.experiment.finish(exit_code=0 if succeeded else 1)

    def _log_sample(self, text: str, step: int) -> None:
        if self._wandb is not None:
            self._wandb.log_text(
                "sample", columns=["step", "text"], data=[[str(step), text]], step=step
            )
        if self._board is not None:
            # TensorBoard renders Markdown and HTML.
            self._board.experiment.add_text("sample", f"<pre>{html.escape(text)}</pre>", step)


def _start_wandb(project: str, folder: Path, run_id: str) -> "WandbLogger":
    from lightning.pytorch.loggers import WandbLogger
    from wandb.errors import Error

    logger = WandbLogger(project=project, name=folder.resolve().name, save_dir=folder, id=run_id)
    try:
        _ = logger.experiment  # Connects now, rather than after the model has loaded.
    except Error as error:
        raise UserError(
            f"--wandb could not start: {str(error).rstrip('.')}. Run `wandb login`, set "
            "WANDB_MODE=offline, or leave the flag out."
        ) from error
    return logger


def _start_tensorboard(folder: Path, run_id: str, first_step: int) -> "TensorBoardLogger":
    from lightning.pytorch.loggers import TensorBoardLogger

    # purge_step hides what a killed run logged after its last state.
    return TensorBoardLogger(
        folder, name="tensorboard", version=run_id, default_hp_metric=False, purge_step=first_step
    )

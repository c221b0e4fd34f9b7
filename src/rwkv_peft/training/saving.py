"""What a run writes, in an order that is safe to kill at any moment.

A resume state is written after the checkpoint and log lines that it vouches for, and files are
deleted only after the state that no longer needs them.
"""

import math
from dataclasses import dataclass, replace

from rwkv_peft.methods.build import Tuned
from rwkv_peft.paths import INIT_FILE
from rwkv_peft.training.metrics import LogFiles, rewound
from rwkv_peft.training.plan import RunPlan
from rwkv_peft.training.plot import PLOT
from rwkv_peft.training.ranks import Ranks
from rwkv_peft.training.resume import Position, write_state
from rwkv_peft.training.step import Stepper


def set_up_folder(plan: RunPlan, tuned: Tuned) -> None:
    """Bring the folder to the point where the run starts. For rank 0, which holds its lock."""
    folder, start = plan.folder, plan.start
    step = start.position.step
    replaced = plan.replaced_files()
    folder.remove([path for at, path in folder.states().items() if at > step or not plan.resumed])
    folder.remove(replaced)
    if not plan.resumed:
        folder.remove([*plan.model.initial_files(folder.path), folder.path / PLOT])
        # It holds no tensors: the seed makes them again.
        write_state(folder, start)
    # On resuming, this makes up for one that has gone missing.
    tuned.save_initial(folder.path)
    if step == 0:
        plan.data.save_vocabulary(folder.path, replaces_model=folder.path / INIT_FILE in replaced)
        logs = rewound(folder.path, plan.schedule.epoch(0), None)
    else:
        epoch = plan.schedule.epoch(step - 1) + plan.schedule.logs_epoch(step - 1)
        logs = rewound(folder.path, epoch, start.origin.logged_steps + step)
    for name, text in logs.items():
        folder.write_text(name, text)
    folder.write_settings(plan.settings)


@dataclass(frozen=True)
class Saver:
    """Every rank makes every call, because gathering the tensors may need them all."""

    plan: RunPlan
    tuned: Tuned
    stepper: Stepper
    ranks: Ranks
    position: Position

    def weights(self, name: str) -> None:
        tensors = self.stepper.trained()
        path = self.plan.folder.path / name
        self.ranks.on_first(lambda: self.tuned.save(path, tensors))

    def checkpoint(self, name: str, validation_loss: float | None) -> None:
        self.weights(name)
        ranked = validation_loss is not None and math.isfinite(validation_loss)
        self.position.checkpoints[name] = validation_loss if ranked else None

    def state(self) -> None:
        plan = self.plan
        state = replace(plan.start, position=self.position, tensors=self.stepper.state_dict())

        def write() -> None:
            LogFiles(plan.folder.path).sync()
            write_state(plan.folder, state)
            self.prune()

        self.ranks.on_first(write)

    def prune(self) -> None:
        """--keep_last. It touches only checkpoints that this run wrote."""
        keep = self.plan.settings.run.keep_last
        if keep is not None and self.ranks.rank == 0:
            older = list(self.position.checkpoints)[:-keep]
            folder, spared = self.plan.folder, [self.position.best, *self.position.earlier_best]
            folder.remove([folder.path / name for name in older if name not in spared])

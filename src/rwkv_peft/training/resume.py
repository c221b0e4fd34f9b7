"""The resume state: where a run stands, what it was started with, and its tensors.

One file holds all three, so that they cannot disagree. The data order, dropout and LISA's draws
are functions of the seed and the step, and need nothing more.
"""

import json
import logging
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.checkpoints.read import load_pickle
from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.errors import UserError
from rwkv_peft.training.folder import RunFolder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "run.json"


@dataclass(frozen=True)
class Origin:
    """What a run was started with. `course` holds everything that decides its result.

    `load_model` and `lora_load` are names in the run's folder, and empty for files elsewhere.
    `initial` holds the fingerprints of the base and of PiSSA's starting point, once they are made.
    """

    seed: int
    run_id: str
    load_model: str
    lora_load: str
    epoch_begin: int
    epoch_count: int
    decay_steps: int
    logged_steps: int
    course: dict[str, Any]
    initial: str = ""


@dataclass
class Position:
    """How far a run has come. `checkpoints` has each one's validation loss, oldest first."""

    step: int = 0
    epoch: int = -1  # of the last step done
    epoch_loss_sum: float = 0.0
    epoch_loss_steps: int = 0
    checkpoints: dict[str, float | None] = field(default_factory=dict)
    validated_on: str = ""  # the fingerprint of the data that gave those losses
    earlier_best: list[str] = field(default_factory=list)  # on other data

    def validate_on(self, fingerprint: str) -> None:
        """Losses on other data cannot rank the checkpoints to come."""
        if fingerprint != self.validated_on:
            self.earlier_best += filter(None, [self.best])
            self.checkpoints, self.validated_on = dict.fromkeys(self.checkpoints), fingerprint

    @property
    def last(self) -> str:
        return next(reversed(self.checkpoints))

    @property
    def best(self) -> str | None:
        losses = {name: loss for name, loss in self.checkpoints.items() if loss is not None}
        return min(reversed(losses), key=losses.__getitem__, default=None)


@dataclass(frozen=True)
class SavedState:
    """`tensors` is mapped from the file, and empty at step 0."""

    origin: Origin
    position: Position
    tensors: dict[str, Tensor]


def write_state(folder: RunFolder, state: SavedState) -> None:
    """Write `state`, keeping only the one before it: two are on disk at most."""
    step = state.position.step
    earlier = [path for other, path in folder.states().items() if other < step]
    folder.remove(earlier[:-1])
    record = {
        "format_version": FORMAT_VERSION,
        "origin": asdict(state.origin),
        "position": asdict(state.position),
    }
    encoded = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
    write_tensors(folder.state_path(step), [(_RECORD, encoded), *state.tensors.items()])


def latest_state(folder: RunFolder) -> SavedState | None:
    """The newest state that is whole, or None if the folder holds no run to continue."""
    paths = list(folder.states().values())
    for path in reversed(paths):
        if state := _read_state(path):
            return state
        logger.warning("%s is truncated or damaged, so it is not used.", path)
    if paths:
        raise UserError(
            f"No resume state in {paths[0].parent} can be read. Continue from a checkpoint in "
            "another --proj_dir, with --load_model or --lora_load, or start again with --overwrite."
        )
    return None


def newest_epoch(folder: RunFolder) -> int:
    """The epoch that the newest resume state has trained into; -1 without one that can be read."""
    states = (_read_state(path, verify=False) for path in reversed(folder.states().values()))
    with suppress(UserError):  # another release's
        return next((state.position.epoch for state in states if state), -1)
    return -1


def check_same_course(origin: Origin, course: Mapping[str, Any], epoch_count: int) -> None:
    """Refuse, by name, whatever would make the rest of the run differ from its beginning."""
    now = json.loads(json.dumps(course))
    changes = [
        f"{name} was {_shown(origin.course.get(name))} and is now {_shown(value)}"
        for name, value in now.items()
        if origin.course.get(name) != value
    ]
    if epoch_count < origin.epoch_count:
        changes.append(f"--epoch_count was {origin.epoch_count} and can only grow")
    if changes:
        raise UserError(
            f"--resume cannot continue a different run: {'; '.join(changes)}. Pass what the run "
            "was started with (its settings.yaml has it), or start from one of its checkpoints in "
            "another --proj_dir."
        )


def _read_state(path: Path, verify: bool = True) -> SavedState | None:
    """`verify` reads the whole file, to compare it with its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip() is not None:
                return None
        tensors = load_pickle(path)
        record = json.loads(tensors.pop(_RECORD).numpy().tobytes())
        version = record["format_version"]
        if version == FORMAT_VERSION:
            return SavedState(Origin(**record["origin"]), Position(**record["position"]), tensors)
    except PermissionError:
        raise
    except Exception:  # Damaged bytes raise almost any type in these parsers.
        return None
    raise UserError(
        f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. "
        "Resume with the release of rwkv-peft that wrote it."
    )


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "not given" if value in (None, "") else str(value)

"""A run's folder: the names in it, who may write there, and what would be lost."""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from rwkv_peft.checkpoints.atomic import PARTIAL_FILES, atomic_path
from rwkv_peft.checkpoints.record import AdapterRecord, record_path
from rwkv_peft.config.files import SETTINGS_HEADER, settings_text
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.pissa import START_FILE
from rwkv_peft.paths import EPOCH_LOG, user_path
from rwkv_peft.training.metrics import foreign_logs, logs_epochs

logger = logging.getLogger(__name__)

FINAL = "rwkv-final.pth"
MERGED = "rwkv-merged.pth"
LAST_GOOD = "rwkv-last-good.pth"
_SETTINGS = "settings.yaml"
_RESOLVED_SETTINGS = "settings-resolved.yaml"

_STATES = "resume"
_LOCK = ".lock"


def checkpoint_name(epoch: int) -> str:
    return f"rwkv-{epoch}.pth"


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


@dataclass(frozen=True)
class RunFolder:
    """`--proj_dir`. It need not exist; only `held`, `write_*` and `remove` change anything."""

    path: Path

    def checkpoints(self) -> dict[int, Path]:
        """rwkv-N.pth by epoch, oldest first."""
        return _numbered(self.path, r"rwkv-([0-9]+)\.pth")

    def states(self) -> dict[int, Path]:
        """Resume states by step, oldest first."""
        return _numbered(self.path / _STATES, r"step-([0-9]+)\.state")

    def state_path(self, step: int) -> Path:
        return self.path / _STATES / f"step-{step}.state"

    def results(self, first_epoch: int = 0) -> list[Path]:
        """The trained weights here, but for the epochs before `first_epoch`."""
        numbered = [path for epoch, path in self.checkpoints().items() if epoch >= first_epoch]
        named = [self.path / name for name in (FINAL, LAST_GOOD, MERGED)]
        return numbered + [path for path in named if path.exists()]

    def name_of(self, file: str) -> str:
        """The file's name if it lies here, which stays true when the folder moves; else ""."""
        path = user_path(file)
        return path.name if path.is_file() and path.parent.resolve() == self.path.resolve() else ""

    def check_writable(self) -> None:
        existing = self._nearest_existing()
        if not existing.is_dir():
            raise UserError(f"--proj_dir: {existing} is not a folder. Name another place.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UserError(
                f"--proj_dir: {existing} is not writable. Name another place, or change its "
                "permissions."
            )

    def check_idle(self) -> None:
        """Refuse early if another run is writing here. `held` is what excludes it."""
        if (self.path / _LOCK).exists():
            with self._locked():
                pass

    def check_space(self, least: int, total: int) -> None:
        """`least` bytes take the run through its first save, and `total` to its end."""
        free = shutil.disk_usage(self._nearest_existing()).free
        if free < least:
            raise UserError(
                f"The disk of {self.path} has {size_text(free)} free, and saving this run once "
                f"takes {size_text(least)}. Free some space, or choose another --proj_dir."
            )
        if free < total:
            logger.warning(
                "All of this run's files take %s, and the disk has %s free: the run will stop "
                "when it is full. --keep_last or a larger --epoch_save needs less.",
                size_text(total),
                size_text(free),
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder and keep other runs out. The system frees the lock of a killed run."""
        (self.path / _STATES).mkdir(parents=True, exist_ok=True)
        with self._locked():
            for folder in (self.path, self.path / _STATES):
                for leftover in folder.glob(PARTIAL_FILES):
                    leftover.unlink()
            yield

    def write_text(self, name: str, text: str) -> None:
        with atomic_path(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def write_settings(self, settings: TrainSettings) -> None:
        """A settings.yaml that no run wrote is the user's own configuration."""
        name, path = _SETTINGS, self.path / _SETTINGS
        if path.is_file() and SETTINGS_HEADER.strip().encode() not in path.read_bytes():
            name = _RESOLVED_SETTINGS
            logger.info("%s is kept as it is. The run's settings go in %s.", path, name)
        self.write_text(name, settings_text(settings))

    def remove(self, paths: Sequence[Path]) -> None:
        """Delete these files, and the record beside each checkpoint."""
        for path in paths:
            path.unlink(missing_ok=True)
            if path.suffix == ".pth":
                record_path(path).unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another run is training in {self.path} right now. Choose another --proj_dir, "
                "or stop that run and pass --resume to continue it or --overwrite to replace it."
            ) from None
        with lock:
            yield

    def _nearest_existing(self) -> Path:
        path = self.path.absolute()
        return next(place for place in (path, *path.parents) if os.path.lexists(place))


def earlier_work(
    folder: RunFolder, first_epoch: int, written: Sequence[Path], state_epoch: int
) -> list[Path]:
    """What a new run from `first_epoch` would destroy. It writes `written` beside its epochs.

    A resume state counts if it holds steps that the checkpoint being continued lacks.
    """
    states = folder.states()
    lost = folder.results(first_epoch)
    kept = [path for epoch, path in folder.checkpoints().items() if epoch < first_epoch]
    continues, replaced = bool(kept), [path for path in written if path.exists()]
    for path, checkpoint in product(replaced, reversed(kept)):
        if _needs(checkpoint, path):
            raise UserError(
                f"This run would replace {path}, which {checkpoint} was made from. Continue that "
                "checkpoint with --lora_load (a whole model with --load_model), or choose another "
                "--proj_dir."
            )
    if continues:
        lost = [path for path in lost if path.name != MERGED]
    elif not states and logs_epochs(folder.path, first_epoch):
        lost.append(folder.path / EPOCH_LOG)
    if not continues or state_epoch >= first_epoch:
        lost += [path for step, path in reversed(states.items()) if step > 0]
    # A run that died before its first save, say out of memory, leaves nothing worth keeping.
    if lost or continues or list(states) != [0]:
        lost += replaced
    return list(dict.fromkeys(lost + foreign_logs(folder.path)))


def _needs(checkpoint: Path, file: Path) -> bool:
    record = AdapterRecord.find(checkpoint)
    if record is None:
        return True
    if file.name == START_FILE:
        return record.method == "pissa"
    return record.base_model == file.name


def check_replaceable(lost: Sequence[Path], inputs: Collection[Path], overwrite: bool) -> None:
    for path in lost:
        if any(path.samefile(source) for source in inputs):
            numbered = path.stem.removeprefix("rwkv-").isdigit()
            later = " number the new epochs after it with --epoch_begin," * numbered
            raise UserError(
                f"This run starts from {path}, and would also replace it. Choose another "
                f"--proj_dir,{later} or continue its run with that run's command and --resume."
            )
    if lost and not overwrite:
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        raise UserError(
            f"This run would replace an earlier run's files: {lost[0]}{more}. Pass --resume to "
            "continue that run, --overwrite to delete it, or choose another --proj_dir."
        )


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    paths = folder.iterdir() if folder.is_dir() else ()
    matches = ((re.fullmatch(pattern, path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))

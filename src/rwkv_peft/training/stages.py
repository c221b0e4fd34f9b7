"""Where a stage of pre-training starts."""

import logging
from dataclasses import replace
from pathlib import Path

from rwkv_peft.checkpoints.read import holds_model, read_tensors
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.paths import INIT_FILE, user_path
from rwkv_peft.training.folder import RunFolder, check_replaceable
from rwkv_peft.training.resume import Origin

logger = logging.getLogger(__name__)


def _starting_from(
    settings: TrainSettings, load_model: str, lora_load: str, epoch_begin: int
) -> TrainSettings:
    return replace(
        settings,
        model=replace(settings.model, load_model=load_model),
        method=replace(settings.method, lora_load=lora_load),
        run=replace(settings.run, epoch_begin=epoch_begin),
    )


def resume_stage(settings: TrainSettings, folder: RunFolder, origin: Origin) -> TrainSettings:
    """Point a resumed stage at the files that it started from, though the folder has newer ones."""
    model, adapter = (
        name and str(folder.path / name) for name in (origin.load_model, origin.lora_load)
    )
    return _starting_from(
        settings,
        model or settings.model.load_model,
        adapter or settings.method.lora_load,
        origin.epoch_begin,
    )


def continue_stage(settings: TrainSettings, folder: RunFolder) -> TrainSettings:
    """Point stage 2 or 3 at the folder's newest model, and at its newest adapter if it has one."""
    load_model, lora_load = settings.model.load_model, settings.method.lora_load
    model, adapter = _newest(folder)
    epochs = []
    if model is not None:
        epochs.append(model[0])
        load_model = str(model[1])
    elif (folder.path / INIT_FILE).exists():
        load_model = str(folder.path / INIT_FILE)
    if adapter is not None and not settings.method.trains_weights:
        epochs.append(adapter[0])
        lora_load = str(adapter[1])
    epoch_begin = max(epochs) + 1 if epochs else settings.run.epoch_begin
    # The folder's own files take the place of those that were named, which must survive that.
    named = map(user_path, (settings.model.load_model, settings.method.lora_load))
    inputs = [path for path in named if path.is_file()]
    check_replaceable(folder.results(epoch_begin), inputs, overwrite=True)
    continued = _starting_from(settings, load_model, lora_load, epoch_begin)
    if continued != settings:
        start = lora_load if lora_load != settings.method.lora_load else load_model
        logger.info(
            "Stage %d continues from %s, with epoch %d.",
            settings.run.my_pile_stage,
            start,
            epoch_begin,
        )
    return continued


def _newest(folder: RunFolder) -> tuple[tuple[int, Path] | None, tuple[int, Path] | None]:
    """The newest whole model, and the newest adapter after it, each with its epoch."""
    adapter = None
    for epoch, path in reversed(folder.checkpoints().items()):
        if holds_model(read_tensors(path)):
            return (epoch, path), adapter
        adapter = adapter or (epoch, path)
    return None, adapter

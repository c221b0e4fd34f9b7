"""Stage 1 of pre-training: write a new model, and stop."""

import logging

from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.sizes import fresh_shape
from rwkv_peft.models.initialise import initial_tensors
from rwkv_peft.paths import EPOCH_LOG, INIT_FILE, METRICS
from rwkv_peft.terminal import printable
from rwkv_peft.training.folder import check_replaceable
from rwkv_peft.training.hardware import is_first_rank
from rwkv_peft.training.metrics import logs_epochs
from rwkv_peft.training.plan import open_folder, open_training_data, with_seed
from rwkv_peft.training.summary import model_line

logger = logging.getLogger(__name__)


def write_new_model(settings: TrainSettings) -> None:
    """The data is optional. If it is given, it is checked and decides the vocabulary."""
    if not settings.model.from_scratch:
        raise UserError(
            "--my_pile_stage 1 only writes a new model, so it has no use for --load_model. Leave "
            "that out, or train from it with --my_pile_stage 3."
        )
    if not is_first_rank():
        return
    settings = with_seed(settings)
    run, folder = settings.run, open_folder(settings.run)
    target = folder.path / INIT_FILE
    if run.resume and target.exists():
        logger.info("%s exists already, so there is nothing to resume.", target)
        return
    lost = [*folder.results(), *folder.states().values(), *[target] * target.exists()]
    if logs_epochs(folder.path, 0):
        lost += [folder.path / EPOCH_LOG, folder.path / METRICS]
    check_replaceable(lost, (), run.overwrite)
    has_data = settings.data.data_file or settings.data.data_type == "dummy"
    data = open_training_data(settings, None) if has_data else None
    shape = fresh_shape(settings.model, data.vocab_size if data else None)
    size = 4 * shape.parameter_count
    folder.check_space(size, size)
    if run.dry_run:
        print(printable(f"{model_line(shape)}\nStage 1 would write it to {target}."))
        return
    with folder.held():
        folder.remove(lost)
        if data:
            data.save_vocabulary(folder.path, replaces_model=target in lost)
        write_tensors(target, initial_tensors(shape, run.random_seed))
        folder.write_settings(settings)
    logger.info(
        "Wrote %s: %s.\nStage 1 trains nothing, so the flags for training had no effect. To train, "
        "run the same command with --my_pile_stage 3.",
        target,
        model_line(shape),
    )

"""Every check of a run, made before a weight is loaded or a file is written."""

import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from rwkv_peft.config.inference import with_line_breaks
from rwkv_peft.config.run import RunSettings
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.data.dataset import TrainingData, open_data
from rwkv_peft.data.order import STAGED_EPOCH_SAMPLES
from rwkv_peft.data.rows import Windows
from rwkv_peft.errors import UserError
from rwkv_peft.methods.meft import check_mergeable
from rwkv_peft.methods.plan import ModelPlan, plan_model
from rwkv_peft.paths import INIT_FILE, user_path
from rwkv_peft.training.course import course_of
from rwkv_peft.training.folder import MERGED, RunFolder, check_replaceable, earlier_work
from rwkv_peft.training.hardware import Hardware, choose_hardware, is_first_rank
from rwkv_peft.training.host_memory import check_meft
from rwkv_peft.training.metrics import steps_before
from rwkv_peft.training.resume import (
    Origin,
    Position,
    SavedState,
    check_same_course,
    latest_state,
    newest_epoch,
)
from rwkv_peft.training.schedule import Schedule
from rwkv_peft.training.stages import continue_stage, resume_stage
from rwkv_peft.training.trackers import check_trackers

logger = logging.getLogger(__name__)

_MOMENT_BYTES = {"adamw": 8, "adamw8bit": 2}


@dataclass(frozen=True)
class RunPlan:
    """A run that can go ahead. `start` is the state it resumes from, or a new one at step 0."""

    settings: TrainSettings
    folder: RunFolder
    model: ModelPlan
    data: TrainingData
    hardware: Hardware
    schedule: Schedule
    start: SavedState
    resumed: bool

    def replaced_files(self) -> list[Path]:
        """What starting this run deletes. Refuses unless --overwrite allows it."""
        if self.resumed:
            return []
        run = self.settings.run
        written = self.model.initial_files(self.folder.path)
        if run.merge and not self.settings.method.trains_weights:
            written.append(self.folder.path / MERGED)
        lost = earlier_work(self.folder, run.epoch_begin, written, newest_epoch(self.folder))
        check_replaceable(lost, self.model.input_files, run.overwrite)
        return lost


def plan_run(settings: TrainSettings, model: ModelPlan | None = None) -> RunPlan:
    """Raises UserError for whatever would fail later. `model` stands in for --load_model."""
    folder = open_folder(settings.run)
    check_trackers(settings.run)
    saved = _state_to_resume(settings.run, folder)
    settings = _with_starting_point(settings, folder, saved)
    if model is None:
        model, hardware, data = _open_inputs(settings, folder, resumed=bool(saved))
    else:
        hardware = choose_hardware(settings, model.shape)
        data = open_training_data(settings, model)
    if model.layout.meft:
        check_meft(model.layout.meft, model.shape.n_embd, settings, hardware)
        if settings.run.merge:
            check_mergeable(model.layout.meft)
    _check_reports(settings, data)
    schedule = _schedule(settings, data, hardware.world_size)
    origin = Origin(
        seed=settings.run.random_seed,
        run_id=secrets.token_hex(4),
        load_model=folder.name_of(settings.model.load_model),
        lora_load=folder.name_of(settings.method.lora_load),
        epoch_begin=settings.run.epoch_begin,
        epoch_count=settings.run.epoch_count if schedule.goal_samples is None else 0,
        decay_steps=schedule.full_steps,
        logged_steps=steps_before(folder.path, settings.run.epoch_begin),
        course=course_of(settings, model, data, hardware, schedule),
    )
    start = SavedState(origin, Position(), {})
    if saved:
        check_same_course(saved.origin, origin.course, origin.epoch_count)
        schedule = replace(schedule, earlier_steps=saved.origin.decay_steps)
        _check_not_past_exit(saved.position, schedule)
        start = replace(saved, origin=replace(saved.origin, epoch_count=origin.epoch_count))
    if data.validation_fingerprint:
        start.position.validate_on(data.validation_fingerprint)
    plan = RunPlan(settings, folder, model, data, hardware, schedule, start, resumed=bool(saved))
    _check_space(plan, freed=sum(path.stat().st_size for path in plan.replaced_files()))
    return plan


def open_folder(run: RunSettings) -> RunFolder:
    folder = RunFolder(user_path(run.proj_dir))
    if is_first_rank():
        folder.check_writable()
        folder.check_idle()
    return folder


def with_seed(settings: TrainSettings, seed: int | None = None) -> TrainSettings:
    """Without `seed`: the one asked for, or else a new one."""
    if seed is None:
        asked = settings.run.random_seed
        seed = asked if asked >= 0 else secrets.randbits(31)
    return replace(settings, run=replace(settings.run, random_seed=seed))


def trained_count(model: ModelPlan) -> int:
    """Parameters that train in one step."""
    return sum(p.numel() for p in model.model.parameters() if p.requires_grad)


def _state_to_resume(run: RunSettings, folder: RunFolder) -> SavedState | None:
    if not run.resume:
        return None
    saved, results = latest_state(folder), folder.results()
    # A run that died before its first save, say out of memory, may start again with other flags.
    if saved and (results or list(folder.states()) != [0]):
        return saved
    if results:
        raise UserError(
            f"--resume finds checkpoints such as {results[0]}, but no resume state. Start from one "
            "with --load_model or --lora_load in another --proj_dir, or pass --overwrite instead."
        )
    logger.info("%s holds no run to resume, so this one starts afresh.", folder.path)
    return None


def _check_not_past_exit(position: Position, schedule: Schedule) -> None:
    ended_there = position.step == schedule.steps and (position.checkpoints or not position.step)
    if position.step >= schedule.steps and not ended_there:
        raise UserError(
            f"The run has passed --my_exit {schedule.run.my_exit} already. Raise it, or leave it "
            "out."
        )


def _with_starting_point(
    settings: TrainSettings, folder: RunFolder, saved: SavedState | None
) -> TrainSettings:
    if saved is None:
        return with_seed(continue_stage(settings, folder) if settings.run.staged else settings)
    origin = saved.origin
    if settings.run.staged:
        settings = resume_stage(settings, folder, origin)
    return with_seed(settings, origin.seed if settings.run.random_seed < 0 else None)


def _open_inputs(
    settings: TrainSettings, folder: RunFolder, resumed: bool
) -> tuple[ModelPlan, Hardware, TrainingData]:
    """The data comes last where it can, because tokenizing takes the longest."""
    data = open_training_data(settings, None) if settings.model.from_scratch else None
    model = plan_model(
        settings.model,
        settings.method,
        None if data is None else data.vocab_size,
        resume_folder=folder.path if resumed else None,
    )
    hardware = choose_hardware(settings, model.shape)
    return model, hardware, data or open_training_data(settings, model)


def open_training_data(settings: TrainSettings, model: ModelPlan | None) -> TrainingData:
    """Without `model`, the data decides the vocabulary of a new one."""
    return open_data(
        settings.data,
        settings.model.vocab_size if model is None else model.shape.vocab_size,
        micro_bsz=settings.run.micro_bsz,
        model_path=model.base.path if model and model.base else None,
        adapter=settings.method.lora_load,
        long_context=settings.hardware.long_context,
        staged=settings.run.my_pile_stage > 0,
    )


def _check_reports(settings: TrainSettings, data: TrainingData) -> None:
    run = settings.run
    if run.sample_prompt:
        if data.tokenizer is None:
            raise UserError(
                "--sample_prompt is text, and no tokenizer is known for this vocabulary. Name one "
                "with --tokenizer, or leave the prompt out."
            )
        data.tokenizer.encode(with_line_breaks(run.sample_prompt))
    elif run.val_check_interval is not None and data.validation is None:
        raise UserError(
            "--val_check_interval has nothing to validate on. Add --val_split or "
            "--validation_data_file, or leave it out."
        )
    if run.merge and settings.method.trains_weights:
        logger.info("--merge has no effect: this run's checkpoints are whole models already.")


def _schedule(settings: TrainSettings, data: TrainingData, world_size: int) -> Schedule:
    run = settings.run
    epoch_samples = len(data.train)
    if run.staged:
        epoch_samples = STAGED_EPOCH_SAMPLES
        if run.epoch_steps is not None:
            logger.info(
                "--epoch_steps has no effect: a stage's epoch is %d samples.", epoch_samples
            )
    elif run.epoch_steps is not None:
        epoch_samples = run.epoch_steps * run.micro_bsz * world_size
    tokens = run.my_exit_tokens or (data.train.tokens if run.staged else 0)
    if not tokens:
        return Schedule(run, world_size, epoch_samples)
    if run.epoch_count != RunSettings.epoch_count:
        logger.info("--epoch_count has no effect: the run ends after %s tokens.", f"{tokens:,}")
    if isinstance(data.train.rows, Windows):
        goal = -(-tokens // settings.data.ctx_len)
    else:
        # Rows of documents differ in length, so they count as the average one.
        goal = -(-tokens * len(data.train) // data.train.tokens)
    if goal <= run.epoch_begin * epoch_samples and not run.staged:
        raise UserError(
            f"--my_exit_tokens counts from epoch 0, and the epochs before --epoch_begin "
            f"{run.epoch_begin} cover its {tokens:,} tokens. Raise it, or lower --epoch_begin."
        )
    return Schedule(run, world_size, epoch_samples, goal)


def _check_space(plan: RunPlan, freed: int) -> None:
    settings, model = plan.settings, plan.model
    count = plan.schedule.checkpoint_count(plan.start.position.step)
    if not count or not is_first_rank():
        return
    state = model.saved_bytes + trained_count(model) * _MOMENT_BYTES[settings.optimizer.optimizer]
    weights = model.shape.parameter_count
    initial = sum(
        4 * weights if path.name == INIT_FILE else model.saved_bytes
        for path in model.initial_files(plan.folder.path)
    )
    # A state is written before the one it follows is let go. So is a checkpoint, beside the best.
    held = sum(path.stat().st_size for path in plan.folder.states().values()) if plan.resumed else 0
    least = initial + model.saved_bytes + max(0, min(2, plan.schedule.steps) * state - held) - freed
    kept = count if settings.run.keep_last is None else min(count, settings.run.keep_last + 2)
    merged = 2 * weights if settings.run.merge and not settings.method.trains_weights else 0
    plan.folder.check_space(least, least + (kept - 1) * model.saved_bytes + merged)

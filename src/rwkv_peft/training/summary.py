"""What a run says before it starts, and when it has ended."""

import shlex
import shutil
import sys
from pathlib import Path

from rwkv_peft.data.tokenizers import Characters
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.training.folder import MERGED
from rwkv_peft.training.memory import MemoryPlan
from rwkv_peft.training.plan import RunPlan, trained_count
from rwkv_peft.training.resume import Position
from rwkv_peft.training.schedule import Schedule

_CURVES = {"exp": "exponentially", "linear": "linearly", "cos": "on a cosine", "wsd": "at the end"}


def summary(plan: RunPlan, memory: MemoryPlan) -> str:
    schedule, step = plan.schedule, plan.start.position.step
    output = f"{plan.folder.path}, seed {plan.start.origin.seed}"
    if plan.resumed:
        output += f"; resuming after step {step:,}"
    model, trained = plan.model, trained_count(plan.model)
    name = model.base.path.name if model.base else "new"
    share = trained / model.shape.parameter_count
    rows = {
        "Model": f"{name}: {model_line(model.shape)}",
        "Method": model.description,
        "Trained": f"{_millions(trained)} parameters ({share:.2%})",
        "Data": plan.data.description,
        "Hardware": plan.hardware.description,
        "Memory": memory.description,
        "Length": _length(schedule, len(plan.data.train)),
        "Rate": _rate(schedule),
        "Output": output,
    }
    return "\n".join(f"{title:<10}{text}" for title, text in rows.items() if text)


def cautions(plan: RunPlan, memory: MemoryPlan) -> list[str]:
    schedule = plan.schedule
    # Whoever asks for a token count gets the share of the data in the summary, and needs no advice.
    notes = [plan.data.coverage(schedule.samples)] if schedule.goal_samples is None else []
    if memory.available is not None and memory.total > memory.available:
        notes.append(f"The run may not fit the card. {memory.advice(memory.available)}")
    if schedule.steps == 0:
        notes.append("The earlier epochs have covered --my_exit_tokens, so nothing is trained.")
    if schedule.warmup_steps >= schedule.decay_steps > 0:
        notes.append(
            f"The run ends within its {schedule.warmup_steps} steps of warm-up, so it never "
            "reaches --lr_init. Lower --warmup_steps."
        )
    origin = plan.start.origin
    earlier = [path for n, path in plan.folder.checkpoints().items() if n < origin.epoch_begin]
    if earlier and not (plan.resumed or origin.load_model or plan.model.loaded):
        notes.append(
            f"--epoch_begin only numbers the epochs: this run does not start from {earlier[-1]}. "
            "To continue from it, give it to --lora_load (a whole model to --load_model)."
        )
    merged = plan.folder.path / MERGED
    stays = merged.exists() and (plan.resumed or earlier) and not plan.settings.run.merge
    trains_on_it = plan.folder.name_of(plan.settings.model.load_model) == MERGED
    if stays and not trains_on_it and plan.start.position.step < schedule.steps:
        notes.append(f"{merged} stays as it is, without this training. --merge 1 renews it.")
    return [note for note in notes if note]


def closing_words(plan: RunPlan, position: Position, base: Path | None) -> str:
    """Names the checkpoint to use, and the command that tries it. `base` is an adapter's."""
    checkpoint = plan.folder.path / (position.best or position.last)
    loss = position.checkpoints[checkpoint.name]
    verdict = f"The last checkpoint is {checkpoint}."
    if loss is not None:
        verdict = f"The best checkpoint is {checkpoint}, with a validation loss of {loss:.4f}."
    words = ["--load_model", str(base or checkpoint)]
    if base:
        words += ["--adapter", str(checkpoint)]
    name = plan.settings.data.tokenizer
    if name not in (None, "chars") and not plan.data.vocabulary.unusual:
        words += ["--tokenizer", str(name)]
    if plan.data.train.corpus.marks is not None:
        command = ["chat", *words]
    else:
        command = ["generate", *words, "--prompt", plan.settings.run.sample_prompt or _prompt(plan)]
    return f"Done. {verdict} Try it:\n  {_command_line(command)}"


def _prompt(plan: RunPlan) -> str:
    """A vocabulary of characters may have no English in it."""
    tokenizer = plan.data.vocabulary.in_use
    if isinstance(tokenizer, Characters):
        return tokenizer.decode(plan.data.train.corpus.tokens[:1])
    return "The"


def model_line(shape: ModelShape) -> str:
    return (
        f"RWKV-{shape.version}, {_counted(shape.n_layer, 'layer')} of width {shape.n_embd}, "
        f"vocabulary {shape.vocab_size}, {_millions(shape.parameter_count)} parameters"
    )


def _millions(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6)):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return f"{count:,}"


def _command_line(words: list[str]) -> str:
    program = ["rwkv-peft"] if shutil.which("rwkv-peft") else [sys.executable, "-m", "rwkv_peft"]
    return shlex.join([*program, *words])


def _length(schedule: Schedule, pass_samples: int) -> str:
    epochs = -(-schedule.steps // schedule.epoch_length)
    passes = schedule.samples / pass_samples
    seen = f"{passes:.3g} pass{'' if passes == 1 else 'es'} over" if passes >= 1 else ""
    return (
        f"{_counted(schedule.steps, 'step')} of {_counted(schedule.step_samples, 'sample')} in "
        f"{_counted(epochs, 'epoch')}: {seen or f'{100 * passes:.2g}% of'} the data"
    )


def _rate(schedule: Schedule) -> str:
    first, last = schedule.run.lr_init, schedule.run.lr_final
    text = f"{first:g}"
    if first != last:
        text += f", going to {last:g} {_CURVES[schedule.curve]}"
    if schedule.warmup_steps:
        text += f", after {_counted(schedule.warmup_steps, 'step')} of warm-up"
    return text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""The export command: checks what a format can hold, then streams the tuned model into it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from rwkv_peft.checkpoints.export.ai00 import as_ai00_lora, write_ai00
from rwkv_peft.checkpoints.export.folder import write_folder
from rwkv_peft.checkpoints.export.gguf import write_gguf
from rwkv_peft.checkpoints.export.vocabulary import Vocabulary
from rwkv_peft.checkpoints.huggingface import WEIGHTS_FILE
from rwkv_peft.checkpoints.read import ModelFile, open_model
from rwkv_peft.checkpoints.record import AdapterRecord, record_path
from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.config.export import ExportSettings
from rwkv_peft.config.inference import SourceSettings
from rwkv_peft.config.method import AdapterSettings
from rwkv_peft.data.tokenizers import VOCABULARY_FILE, Characters, HuggingFace, load_tokenizer
from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Lora
from rwkv_peft.methods.merging import TOLERATED_LOSS, MergedWeights, check_output
from rwkv_peft.methods.parts import part_of
from rwkv_peft.methods.saved import NAMES, SavedAdapter, open_adapter
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.device import DTYPES
from rwkv_peft.paths import user_path

logger = logging.getLogger(__name__)

# The program that reads each kind of format, and the versions that it has.
_READERS = {
    "gguf": ("llama.cpp", ("6", "7")),
    "hf": ("Hugging Face", ("4", "6", "7")),
    "ai00": ("Ai00", ("4", "5.2", "6", "7")),
}


@dataclass(frozen=True)
class _Job:
    settings: ExportSettings
    source: SourceSettings
    adapter: str
    base: ModelFile
    saved: SavedAdapter
    inputs: list[Path | None]

    @property
    def output(self) -> Path:
        return user_path(self.settings.output)

    @property
    def weights(self) -> MergedWeights:
        return MergedWeights(self.base.tensors, self.saved)

    @property
    def shape(self) -> ModelShape:
        """Of the tuned model, which MEFT's neurons widen."""
        added = self.saved.meft.neurons if self.saved.meft else 0
        return replace(self.base.shape, dim_ffn=self.base.shape.dim_ffn + added)

    @property
    def states(self) -> list[str]:
        return [name for name in self.weights if part_of(name) == "state"]

    def claim(self, path: Path) -> Path:
        """Refuses a path that is an input, or that is taken and may not be replaced."""
        if path.is_dir() and path.resolve() == self.base.path.resolve():
            raise UserError(f"The output would replace the input {path}. Choose another name.")
        check_output(path, self.inputs)
        taken = any(path.iterdir()) if path.is_dir() else path.exists()
        if taken and not self.settings.overwrite:
            raise UserError(f"{path} exists. Choose another --output, or add --overwrite.")
        return path


def export(settings: ExportSettings, source: SourceSettings, adapter: AdapterSettings) -> None:
    target = settings.target
    base = open_model(source.load_model)
    _check_shape(base.shape, target.partition("-")[0])
    inputs: list[Path | None] = [base.path]
    if adapter.adapter:
        saved, path = open_adapter(adapter, base), user_path(adapter.adapter)
        inputs += [path, record_path(path), saved.start.path if saved.start else None]
    elif adapter.quant in (None, "none"):
        saved = SavedAdapter("full", {})
    else:
        raise UserError(
            "--quant says what an adapter was trained on, and does not make the export smaller. "
            "Leave it out; llama.cpp and Ai00 quantize models themselves."
        )
    if source.tokenizer and target not in ("gguf", "hf"):
        logger.info("--tokenizer has no effect: --format %s holds no tokenizer.", target)
    _EXPORTS[target](_Job(settings, source, adapter.adapter, base, saved, inputs))


def _check_shape(shape: ModelShape, kind: str) -> None:
    if kind not in _READERS:
        return
    program, versions = _READERS[kind]
    fix = "`rwkv-peft merge` writes a .pth file, which the rwkv package and RWKV-Runner read."
    if shape.version not in versions:
        raise UserError(
            f"{program} has no RWKV-{shape.version}, only versions {', '.join(versions)}. {fix}"
        )
    if shape.dim_att != shape.n_embd:
        raise UserError(
            f"{program} needs dim_att equal to n_embd, and this model has {shape.dim_att} and "
            f"{shape.n_embd}. {fix}"
        )
    if kind == "ai00" and shape.major == 7 and shape.n_layer == 1:
        raise UserError(f"Ai00 takes RWKV-7's sizes from layer 1, which this model lacks. {fix}")


def _gguf(job: _Job) -> None:
    _refuse_states(job, "llama.cpp")
    path = job.claim(job.output)
    dtype = _dtype(job, "fp16")
    write_gguf(path, job.shape, job.weights, _vocabulary(job), DTYPES[dtype])
    logger.info("Wrote %s in %s. To try it: llama-cli -m %s", path, dtype, path)


def _huggingface(job: _Job) -> None:
    _refuse_states(job, "A Hugging Face folder")
    folder = job.claim(job.output)
    if folder.is_file():
        raise UserError(f"{folder} is a file, but --format hf writes a folder. Use another name.")
    if folder.is_dir():
        for name in (WEIGHTS_FILE, "config.json"):
            check_output(folder / name, job.inputs)
    vocabulary = _vocabulary(job)
    if (folder / VOCABULARY_FILE).exists() and VOCABULARY_FILE not in vocabulary.own_files:
        raise UserError(
            f"{folder / VOCABULARY_FILE} is another model's, and would be taken for this one's "
            "tokenizer. Move it away, or choose another --output."
        )
    stored = job.weights.stored_dtype("head.weight")
    dtype = _dtype(job, {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(stored, "fp32"))
    write_folder(folder, job.shape, job.weights, vocabulary, DTYPES[dtype])
    after = "" if job.base.shape.major == 4 else ", after `import fla`"
    logger.info("Wrote %s in %s. AutoModelForCausalLM loads it%s.", folder, dtype, after)


def _ai00_model(job: _Job) -> None:
    path, state_path = job.claim(job.output), _state_path(job)
    dtype, weights = _dtype(job, "fp16", fixed=True), job.weights
    names = (name for name in weights if part_of(name) != "state")
    write_ai00(path, ((name, weights[name]) for name in names))
    logger.info("Wrote %s in %s.", path, dtype)
    _write_state(job, state_path)


def _ai00_lora(job: _Job) -> None:
    tensors, lora = _plain_lora(job)
    if ignored := [name for name in tensors if part_of(name) in ("emb", "head")]:
        raise UserError(
            f"The adapter has trained {' and '.join(ignored)}, which Ai00 does not read from a "
            "LoRA file. Export the whole model with --format ai00."
        )
    path, state_path = job.claim(job.output), _state_path(job)
    tensors = {name: tensor for name, tensor in tensors.items() if part_of(name) != "state"}
    write_ai00(path, as_ai00_lora(tensors, job.base.tensors))
    logger.info("Wrote %s. In Ai00, list it under [[lora]] with alpha = %g.", path, lora.alpha)
    _write_state(job, state_path)


def _ai00_state(job: _Job) -> None:
    if not job.states:
        raise UserError(
            "There is no tuned state to export. Give one with --adapter, or use --format ai00."
        )
    if any(part_of(name) != "state" for name in job.saved.tensors):
        raise UserError(
            f"The state was trained together with {NAMES[job.saved.method]}, and is wrong without "
            "it. Use --format ai00 or ai00-lora, which write the state beside their file."
        )
    _write_state(job, job.claim(job.output))


def _lora(job: _Job) -> None:
    tensors, lora = _plain_lora(job)
    if job.output == record_path(job.output):
        raise UserError(f"The LoRA's record needs the name {job.output}. End --output in .pth.")
    path = job.claim(job.output)
    job.claim(record_path(path))
    base = job.base
    record = job.saved.record or AdapterRecord(
        "lora", str(base.path), base.fingerprint, state_tune=bool(job.states)
    )
    record = replace(
        record, method="lora", start_fingerprint=None, lora_r=lora.rank, lora_alpha=lora.alpha
    )
    write_tensors(path, tensors.items(), root=record.stamp)
    record.write(path)
    logger.info("Wrote %s: a LoRA of rank %d. Its alpha is %g.", path, lora.rank, lora.alpha)


_EXPORTS = {
    "gguf": _gguf,
    "hf": _huggingface,
    "ai00": _ai00_model,
    "ai00-lora": _ai00_lora,
    "ai00-state": _ai00_state,
    "lora": _lora,
}


def _plain_lora(job: _Job) -> tuple[dict[str, Tensor], Lora]:
    """The same change as LoRA tensors in fp32. For PiSSA that takes twice the rank."""
    saved = job.saved
    if saved.adapter is None:
        raise UserError(
            f"--format {job.settings.target} writes an adapter's low-rank matrices, and there are "
            "none. Give a LoRA, PiSSA or MiSS file with --adapter, or choose another --format."
        )
    if saved.quant != "none":
        raise UserError(
            f"The adapter was trained on the base as {saved.quant} rounds it, and as a LoRA of "
            "the dense base it would be another model. Export or merge the whole model instead."
        )
    lora = saved.adapter
    if saved.start or not isinstance(lora, Lora):
        rank = lora.rank * (2 if saved.start else 1)
        lora = Lora(rank, rank)
    tensors = {n: t.float() for n, t in saved.tensors.items() if part_of(n) != "adapter"}
    for linear in saved.linears:
        up, down = saved.update(linear, job.base.tensors[f"{linear}.weight"].shape[1])
        tensors[f"{linear}.lora_A"] = down
        tensors[f"{linear}.lora_B"] = up * (lora.rank / lora.alpha)
    return tensors, lora


def _refuse_states(job: _Job, holder: str) -> None:
    if job.states:
        raise UserError(
            f"{holder} has no place for a tuned state, and the model would lose that training. "
            "Use the state in Ai00 (--format ai00) or RWKV-Runner, or tune with LoRA instead."
        )


def _state_path(job: _Job) -> Path | None:
    """Where the state goes that accompanies an Ai00 model or LoRA."""
    if job.states and job.output.suffix == ".state":
        raise UserError(f"The state needs the name {job.output}. End --output in .st.")
    return job.claim(job.output.with_suffix(".state")) if job.states else None


def _write_state(job: _Job, path: Path | None) -> None:
    if path:
        weights = job.weights
        write_ai00(path, ((name, weights[name]) for name in job.states))
        logger.info("Wrote the tuned state to %s. In Ai00, list it under [[state]].", path)


def _dtype(job: _Job, usual: str, *, fixed: bool = False) -> str:
    """`usual`, or else the narrowest dtype that keeps the adapter's update, unless it is set."""
    asked = usual if fixed else job.settings.dtype
    candidates = list(dict.fromkeys([usual, "fp16", "fp32"])) if asked == "auto" else [asked]
    for name in candidates:
        lost = job.weights.rounding_loss(DTYPES[name])
        if lost <= TOLERATED_LOSS:
            break
        if name == candidates[-1]:
            logger.warning("Rounding to %s loses %.0f%% of the update.", name, 100 * lost)
        else:
            logger.info("Not using %s: it would lose %.0f%% of the update.", name, 100 * lost)
    return name


def _vocabulary(job: _Job) -> Vocabulary:
    base = job.base
    tokenizer = load_tokenizer(job.source.tokenizer, base.shape.vocab_size, base.path, job.adapter)
    source = tokenizer.source if isinstance(tokenizer, HuggingFace) else None
    own_files = {VOCABULARY_FILE: tokenizer.source} if isinstance(tokenizer, Characters) else {}
    return Vocabulary(tokenizer.pieces, tokenizer.end_token, source, own_files)

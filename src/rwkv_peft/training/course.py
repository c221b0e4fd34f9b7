"""Which settings decide a run's result, and so must stay the same when it resumes."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rwkv_peft.checkpoints.fingerprint import fingerprint
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.data.dataset import TrainingData
from rwkv_peft.methods.plan import ModelPlan
from rwkv_peft.training.hardware import Hardware
from rwkv_peft.training.schedule import Schedule

# A setting that is listed nowhere here must not change.
_FREE = {
    *("proj_dir", "resume", "resume_minutes", "overwrite", "dry_run", "merge", "my_exit"),
    *("epoch_save", "keep_last", "val_check_interval", "validation_data_file", "sample_prompt"),
    *("wandb", "tensorboard", "enable_progress_bar"),
    # These change speed, memory and at most rounding.
    *("accelerator", "strategy", "op", "grad_cp", "gpu_memory", "ds_bucket_mb", "cuda_graph"),
    *("pack", "meft_on_gpu"),
}
# Compared by what they come to, so that files can move and the batch can be spread differently.
_RESOLVED = {
    *("load_model", "lora_load", "pissa_init", "data_file", "tokenizer", "precision"),
    *("n_layer", "n_embd", "dim_att", "dim_ffn", "vocab_size", "head_size_a", "my_testing"),
    *("micro_bsz", "accumulate_grad_batches", "devices", "num_nodes", "epoch_steps", "epoch_count"),
    *("lora_r", "lora_alpha", "lora_parts", "train_parts", "emb", "quant", "lr_schedule"),
}


def course_of(
    settings: TrainSettings,
    model: ModelPlan,
    data: TrainingData,
    hardware: Hardware,
    schedule: Schedule,
) -> dict[str, Any]:
    """Values under the names by which a refusal calls them."""
    flags = {
        f"--{name}": value
        for name, value in settings.flat().items()
        if name not in _FREE | _RESOLVED
    }
    # A new model has no file until the run has begun. Its seed and sizes define it.
    base = model.base.fingerprint if model.base and not settings.model.from_scratch else ""
    loaded = fingerprint(model.loaded.tensors) if model.loaded else ""
    batch = "--micro_bsz x --accumulate_grad_batches x --devices x --num_nodes"
    epoch = "--epoch_steps x --micro_bsz x --devices x --num_nodes"
    adapter = model.layout.adapter
    return flags | {
        "--lora_r": adapter and adapter.rank,
        "--lora_alpha": model.lora_alpha,
        "what trains (--lora_parts, --train_parts, --emb)": model.trained_parts,
        "--quant": model.layout.quant,
        "--lr_schedule": schedule.curve,
        "the checksum of --load_model": base[:12],
        "the checksum of --lora_load": loaded[:12],
        "--pissa_init": Path(settings.method.pissa_init).name,
        **{f"the model's {name}": size for name, size in asdict(model.shape).items()},
        "the checksum of the samples (--data_file, --tokenizer)": data.fingerprint[:12],
        "--precision": hardware.precision,
        f"the batch ({batch})": schedule.step_samples,
        f"the samples in an epoch ({epoch})": schedule.epoch_samples,
    }

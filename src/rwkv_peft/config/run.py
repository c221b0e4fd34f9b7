"""The settings of a run around its steps: length, rates, saving and reports."""

from dataclasses import dataclass

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError


@dataclass(frozen=True)
class RunSettings:
    """Length, learning rate, saving and reports"""

    proj_dir: str = setting("out", "The folder for checkpoints, logs and the resume state.")
    micro_bsz: int = setting(4, "Samples per device in one forward pass.", minimum=1, maximum=10**6)
    accumulate_grad_batches: int = setting(1, "Micro-batches per optimizer step.", minimum=1)
    epoch_steps: int | None = setting(
        None, "Micro-batches per device in an epoch. Default: one pass over the data.", minimum=1
    )
    epoch_count: int = setting(1, "The run ends after this many epochs.", minimum=1)
    epoch_begin: int = setting(
        0,
        "The number of the first epoch; the data continues from there too.",
        minimum=0,
        maximum=10**9,
    )
    epoch_save: int = setting(
        1,
        "Write rwkv-<epoch>.pth in the first epoch, every this many epochs and in the last. "
        "0 writes only the last.",
        minimum=0,
    )
    lr_init: float = setting(
        1e-4, "The learning rate at the end of warm-up.", minimum=0, maximum=1e30
    )
    lr_final: float = setting(1e-5, "The learning rate of the last step.", minimum=0, maximum=1e30)
    warmup_steps: int = setting(
        -1,
        "Optimizer steps over which the rate climbs from a fifth of its value. "
        "-1 takes a tenth of the run, and at most 20 steps.",
        minimum=-1,
    )
    lr_schedule: str | None = setting(
        None,
        "How the rate falls: exp, cos (also cos_decay), or wsd, which holds it and falls in the "
        "last fifth. Default: exp, or cos when a token count sets the run's length.",
        choices=("exp", "cos", "cos_decay", "wsd"),
    )
    my_pile_stage: int = setting(
        0,
        "Pre-training: 1 writes rwkv-init.pth and stops; 2 and 3 continue from the newest "
        "checkpoint in --proj_dir, and 2 trains the time parameters at five times the rate.",
        choices=(0, 1, 2, 3),
        aliases=("train_stage",),
    )
    my_exit: int | None = setting(None, "Stop after the epoch with this number.", minimum=0)
    my_exit_tokens: int = setting(
        0,
        "Train on this many tokens, then write rwkv-final.pth. In stages 2 and 3, 0 means all "
        "the tokens of the data.",
        minimum=0,
    )
    random_seed: int = setting(
        -1,
        "Seeds the data order, initialisation and dropout. -1 draws one and records it.",
        minimum=-1,
        maximum=2**32 - 1,
    )
    resume: bool = setting(
        False, "Continue the run in --proj_dir exactly, or start it if the folder holds none."
    )
    resume_minutes: float = setting(
        10.0, "Also write the resume state this often. 0 writes it after every step.", minimum=0
    )
    overwrite: bool = setting(False, "Delete an earlier run's checkpoints in --proj_dir.")
    keep_last: int | None = setting(
        None,
        "Keep only this many of the run's newest checkpoints, and its best. Default: keep all.",
        minimum=1,
    )
    val_check_interval: float | None = setting(
        None,
        "Also validate every this many optimizer steps, or up to 1.0 this share of an epoch. "
        "Validation always runs before training and after each epoch.",
        minimum=0,
        point_matters=True,
    )
    sample_prompt: str = setting(
        "", r"At each validation, log how the model continues this; \n is a line break."
    )
    wandb: str = setting("", "Log to this Weights & Biases project.")
    tensorboard: bool = setting(False, "Log for TensorBoard, in --proj_dir.")
    enable_progress_bar: bool = setting(
        True, "Show progress: a bar in a terminal, a line every half minute elsewhere."
    )
    merge: bool = setting(False, "At the end, also merge the last checkpoint into rwkv-merged.pth.")
    dry_run: bool = setting(
        False, "Check everything, print the plan and the predicted GPU memory, and stop."
    )

    def __post_init__(self) -> None:
        if not self.proj_dir.strip():
            raise UserError("--proj_dir is empty. Name a folder for the run's files.")
        if self.resume and self.overwrite:
            raise UserError(
                "--resume continues the earlier run and --overwrite deletes it. Pass only one."
            )
        if self.my_exit is not None and self.my_exit < self.epoch_begin:
            raise UserError(
                f"--my_exit {self.my_exit} comes before --epoch_begin {self.epoch_begin}, so "
                "nothing would train. Raise --my_exit or leave it out."
            )
        interval = self.val_check_interval
        if interval is not None and (interval == 0 or (interval > 1 and interval % 1)):
            raise UserError(
                f"--val_check_interval {interval:g} is neither a whole number of steps nor a "
                "share of an epoch. Pass a value such as 100 or 0.25."
            )

    @property
    def staged(self) -> bool:
        """Whether this is a stage of pre-training that trains."""
        return self.my_pile_stage >= 2

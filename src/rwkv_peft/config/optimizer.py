"""Settings of the optimizer."""

from dataclasses import dataclass

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer

    The learning rate and its schedule belong to the run.
    """

    optimizer: str = setting(
        "adamw",
        "adamw8bit keeps the moments of matrices in 8 bits: 6 bytes less per trained parameter.",
        choices=("adamw", "adamw8bit"),
    )
    beta1: float = setting(0.9, "Decay of Adam's first moment.", minimum=0)
    beta2: float = setting(0.99, "Decay of Adam's second moment.", minimum=0)
    adam_eps: float = setting(1e-8, "Added to the denominator of Adam's update.")
    weight_decay: float = setting(
        0.0, "Decoupled weight decay. It spares vectors and the model's time parameters.", minimum=0
    )
    weight_decay_final: float = setting(
        -1.0, "Move the decay exponentially to this value over the run; 0 or less keeps it fixed."
    )
    layerwise_lr: int = setting(
        1, "1 trains time_decay and w0 at twice the rate, time_first at 3 times.", choices=(0, 1)
    )
    grad_clip: float = setting(1.0, "Largest norm of the gradient; 0 does not clip.", minimum=0)

    def __post_init__(self) -> None:
        for name, beta in (("beta1", self.beta1), ("beta2", self.beta2)):
            if not 0 <= beta < 1:
                raise UserError(f"--{name} is {beta}. Give a value from 0 to just below 1.")
        # Below this it is zero in fp32, and a weight without a gradient would become 0 / 0.
        if not self.adam_eps >= 1e-37:
            raise UserError(f"--adam_eps is {self.adam_eps}. Give a positive value, such as 1e-8.")
        if self.weight_decay_final > 0 and self.weight_decay == 0:
            raise UserError(
                "--weight_decay_final moves the decay exponentially, which cannot start from 0. "
                "Give --weight_decay too, or leave it out."
            )

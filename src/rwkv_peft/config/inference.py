"""Settings of the commands that use a model: eval, generate and chat."""

from dataclasses import dataclass

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError


@dataclass(frozen=True)
class SamplingSettings:
    """Sampling."""

    max_tokens: int = setting(256, "The most tokens to write for one prompt", minimum=1)
    temperature: float = setting(
        1.0, "Divides the logits. 0 always takes the likeliest token", minimum=0
    )
    top_p: float = setting(
        0.5,
        "Sample among the likeliest tokens that have this much probability together",
        minimum=0,
        maximum=1,
    )
    seed: int | None = setting(
        None, "Makes the text repeatable. Without it, each run differs", aliases=("random_seed",)
    )
    stop: tuple[str, ...] = setting(
        (), r"End before this text, in which \n is a line break. May be given several times"
    )

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("--stop is empty, which would end the text at once. Leave it out.")

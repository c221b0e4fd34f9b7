"""Settings of the commands that use a model: eval, generate and chat."""

import re
from dataclasses import dataclass

from rwkv_peft.config.data import TOKENIZER_HELP
from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError


@dataclass(frozen=True)
class SourceSettings:
    """Model"""

    load_model: str = setting(
        "",
        "A .pth or .safetensors file, a Hugging Face folder, or hf://OWNER/REPO/FILE",
        aliases=("base_model",),
    )
    tokenizer: str | None = setting(None, TOKENIZER_HELP)

    def __post_init__(self) -> None:
        if not self.load_model:
            raise UserError("No model is given. Add --load_model with the model's file.")


@dataclass(frozen=True)
class PromptSettings:
    """Prompt"""

    prompt: str | None = setting(
        None, r"The text to continue, in which \n is a line break and \\n is not"
    )
    prompt_file: str = setting("", "A UTF-8 file to continue as it is; - is standard input")

    def __post_init__(self) -> None:
        if (self.prompt is None) == (not self.prompt_file):
            raise UserError("Give the text to continue with one of --prompt and --prompt_file.")


@dataclass(frozen=True)
class ChatSettings:
    """Chat"""

    system: str = setting("", r"A system message to begin with, in which \n is a line break")


@dataclass(frozen=True)
class SamplingSettings:
    """Sampling."""

    max_tokens: int = setting(512, "The most tokens to write for one prompt", minimum=1)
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


def with_line_breaks(typed: str) -> str:
    r"""Text from a command line, where a line break is hard to type and `\n` stands for one."""
    return re.sub(r"\\\\?n", lambda match: "\n" if len(match[0]) == 2 else r"\n", typed)

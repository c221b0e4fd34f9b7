"""Which model to train: a checkpoint, or the sizes of a new one."""

from dataclasses import dataclass

from rwkv_peft.config.setting import setting

VERSIONS = {"x040": "4", "x052": "5.2", "x060": "6", "x070": "7"}


@dataclass(frozen=True)
class ModelSettings:
    """Model

    A checkpoint gives its own sizes, and a size that disagrees with it is refused. As in the
    original, a size of 0 means "not given".
    """

    load_model: str = setting(
        "", "A .pth or .safetensors file, or hf://OWNER/REPO/FILE. Without it, or 0: a new model."
    )
    n_layer: int | None = setting(None, "Layers of a new model.", minimum=0, maximum=1024)
    n_embd: int | None = setting(None, "Width of a new model.", minimum=0, maximum=65536)
    dim_att: int | None = setting(
        None, "Width of a new model's time mix; n_embd if not given.", minimum=0, maximum=65536
    )
    dim_ffn: int | None = setting(
        None,
        "Width of a new model's channel mix; its version's usual one if not given.",
        minimum=0,
        maximum=2**20,
    )
    vocab_size: int | None = setting(
        None, "Vocabulary of a new model; the tokenizer's if not given.", minimum=0, maximum=2**22
    )
    head_size_a: int | None = setting(
        None,
        "Head size of a new model; 64 if not given.",
        aliases=("head_size",),
        minimum=0,
        maximum=1024,
    )
    my_testing: str | None = setting(
        None, "RWKV version of a new model; x070 if not given.", choices=tuple(VERSIONS)
    )
    dropout: float = setting(0.0, "Dropout on the residual stream.", minimum=0, maximum=0.99)

    @property
    def from_scratch(self) -> bool:
        return self.load_model in ("", "0")

"""The size flags: they define a new model, and must agree with a loaded one."""

from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.config.model import VERSIONS, ModelSettings
from rwkv_peft.errors import UserError
from rwkv_peft.models.shape import ModelShape


def check_sizes(settings: ModelSettings, base: ModelFile) -> None:
    shape = base.shape
    actual: dict[str, int | str] = {
        "my_testing": next(k for k, version in VERSIONS.items() if version[0] == shape.version[0]),
        "n_layer": shape.n_layer,
        "n_embd": shape.n_embd,
        "dim_att": shape.dim_att,
        "dim_ffn": shape.dim_ffn,
        "vocab_size": shape.vocab_size,
    }
    if shape.major > 4:
        actual["head_size_a"] = shape.head_size
    for flag, value in actual.items():
        given = getattr(settings, flag)
        if given and given != value:
            raise UserError(
                f"--{flag} is {given}, but {base.path} has {value}. "
                f"Drop --{flag}: sizes are read from the model."
            )


def fresh_shape(settings: ModelSettings, vocab_size: int | None) -> ModelShape:
    """`vocab_size` is the data's, which `--vocab_size` overrides."""
    vocab_size = settings.vocab_size or vocab_size
    if not (settings.n_layer and settings.n_embd and vocab_size):
        raise UserError(
            "There is no model to train. Give --load_model, or for a new model --n_layer and "
            f"--n_embd{'' if vocab_size else ' and --vocab_size'}."
        )
    return ModelShape.fresh(
        VERSIONS[settings.my_testing or "x070"],
        n_layer=settings.n_layer,
        n_embd=settings.n_embd,
        vocab_size=vocab_size,
        dim_att=settings.dim_att,
        dim_ffn=settings.dim_ffn,
        head_size=settings.head_size_a,
    )

"""How a model is tuned, how a saved adapter is read, and how it is merged."""

import re
from dataclasses import dataclass, fields

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError

ADAPTER_METHODS = ("lora", "pissa", "miss")
ADAPTED_PARTS = ("att", "ffn")
TRAINED_PARTS = ("time", "ln", "ln_out", "emb", "head")
QUANT_CHOICES = ("none", "int8", "nf4", "fp4", "4bit", "fp8")

DEFAULT_RANK = 8
DEFAULT_ALPHA = 32.0
DEFAULT_PARTS = ("att", "ln", "time")
DEFAULT_NEURONS = 4096
DEFAULT_TOPK = 64

# The methods that read each setting; every method reads those not listed.
_READ_BY = {
    "lora_r": ADAPTER_METHODS,
    "lora_alpha": ("lora",),
    "lora_dropout": ("lora",),
    "lora_parts": ADAPTER_METHODS,
    "train_parts": ADAPTER_METHODS,
    "emb": ADAPTER_METHODS,
    "svd_niter": ("pissa",),
    "pissa_init": ("pissa",),
    "lisa_r": ("lisa",),
    "lisa_k": ("lisa",),
    **{f"meft_{name}": ("meft",) for name in ("neurons", "topk", "layers", "experts", "on_gpu")},
}


def canonical_quant(quant: str | None) -> str | None:
    """The format's own name. None, for "not given", stays None."""
    return "fp4" if quant == "4bit" else quant


@dataclass(frozen=True)
class MethodSettings:
    """Method

    Rank, alpha, parts and quantization that are not given come from `lora_load`, if there is one.
    """

    peft: str = setting(
        "none",
        "How to tune. none trains every weight, unless the states are tuned.",
        choices=("none", "lora", "pissa", "lisa", "miss", "meft"),
    )
    state_tune: bool = setting(False, "Train each layer's initial state, alone or with an adapter.")
    lora_r: int | None = setting(
        None, "Rank of LoRA, PiSSA or MiSS; 8 if not given.", minimum=1, maximum=4096
    )
    lora_alpha: float | None = setting(None, "LoRA's scale is alpha / rank; 32 if not given.")
    lora_dropout: float = setting(0.01, "Dropout on LoRA's input.", minimum=0, maximum=0.99)
    lora_parts: tuple[str, ...] | None = setting(
        None,
        "att and ffn get adapters, the other parts train directly; att,ln,time if not given.",
        choices=ADAPTED_PARTS + TRAINED_PARTS,
    )
    train_parts: tuple[str, ...] | None = setting(
        None,
        "What trains beside adapters on att and ffn. Its ln includes ln_out.",
        choices=TRAINED_PARTS,
    )
    emb: bool = setting(False, "Train the embedding and the head beside the adapters.")
    lora_load: str = setting("", "Continue from this adapter or state file.")
    svd_niter: int = setting(4, "Iterations of PiSSA's randomized SVD.", minimum=0, maximum=1000)
    pissa_init: str = setting("", "PiSSA's starting point (init_lora.pth), instead of an SVD.")
    lisa_r: int = setting(2, "Layers that LISA trains at a time.", minimum=1)
    lisa_k: int = setting(100, "Optimizer steps between LISA's draws.", minimum=1)
    meft_neurons: int | None = setting(
        None, "Neurons that MEFT adds to a layer; 4096 if not given.", minimum=1, maximum=2**20
    )
    meft_topk: int | None = setting(
        None, "Neurons that each token uses; 64 if not given. 0 is all, and can merge.", minimum=0
    )
    meft_layers: tuple[str, ...] | None = setting(
        None, "The layers that MEFT adapts, counted from 0, as in 3,12-23; all if not given."
    )
    meft_experts: int | None = setting(
        None,
        "A router picks this many of sqrt(neurons) groups for each token; no router if not given.",
        minimum=0,
    )
    meft_on_gpu: bool = setting(False, "Train MEFT in GPU memory: faster, if there is room.")
    quant: str | None = setting(
        None, "Keep the frozen linear layers in this format; 4bit is fp4.", choices=QUANT_CHOICES
    )

    def __post_init__(self) -> None:
        _check_alpha(self.lora_alpha if self.peft == "lora" else None)
        self.meft_ranges()
        if self.lora_parts == ():
            raise UserError(
                "--lora_parts names no part. Give some, as in att,ffn, or leave it out."
            )
        if self.peft == "lisa" and self.state_tune:
            raise UserError(
                "LISA trains the weights themselves, and state tuning needs them frozen. "
                "Choose one, or tune the states together with --peft lora, pissa or miss."
            )
        if self.trains_weights and self.quant not in (None, "none"):
            raise UserError(
                f"--quant {self.quant} freezes the linear layers, which "
                f"{'LISA' if self.peft == 'lisa' else 'full tuning'} has to train. "
                "Drop --quant, or use --peft lora, pissa, miss or state."
            )

    @property
    def name(self) -> str:
        """full, state, lisa, or the adapter's method (whether or not the states train too)."""
        if self.peft != "none":
            return self.peft
        return "state" if self.state_tune else "full"

    @property
    def trains_weights(self) -> bool:
        """Whether the run saves a whole model, rather than an adapter or states."""
        return self.name in ("full", "lisa")

    def meft_ranges(self) -> list[range] | None:
        """The layers that `meft_layers` names. None is all of them."""
        text = " ".join(("all",) if self.meft_layers is None else self.meft_layers)
        if text.strip().lower() == "all":
            return None
        words = re.findall(r"[^\s,\[\]]+", text)
        found = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word) for word in words]
        ranges = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in found]
        if not ranges or not all(ranges):
            raise UserError(
                f"--meft_layers {text!r} is not a list of layers. Write it like 3,12-23, or all."
            )
        return ranges

    def unread(self) -> list[str]:
        """Names of the settings that were changed but mean nothing to this method."""
        return [
            field.name
            for field in fields(self)
            if self.name not in _READ_BY.get(field.name, (self.name,))
            and getattr(self, field.name) != field.default
        ]


@dataclass(frozen=True)
class AdapterSettings:
    """Adapter

    The record beside an adapter (rwkv-N.json) gives everything but the adapter's path. The other
    settings are for the original's files, which have no record.
    """

    adapter: str = setting(
        "",
        "A LoRA, PiSSA, MiSS, MEFT or state file.",
        aliases=("lora_checkpoint", "state_checkpoint", "lora_load"),
    )
    type: str | None = setting(
        None, "The adapter's method.", choices=("lora", "pissa", "miss", "bone", "disha", "state")
    )
    lora_alpha: float | None = setting(None, "The alpha that the LoRA was trained with.")
    lora_init: str = setting(
        "", "PiSSA's starting point, if it is not beside the adapter.", aliases=("pissa_init",)
    )
    quant: str | None = setting(
        None, "Format of the base's linear layers; 4bit is fp4.", choices=QUANT_CHOICES
    )

    def __post_init__(self) -> None:
        _check_alpha(self.lora_alpha)
        for name in ("type", "lora_alpha", "lora_init"):
            if getattr(self, name) and not self.adapter:
                raise UserError(f"--{name} describes an adapter, but none is given. Add --adapter.")

    @property
    def method(self) -> str | None:
        return "miss" if self.type in ("bone", "disha") else self.type


@dataclass(frozen=True)
class MergeSettings:
    """Merge"""

    base_model: str = setting(
        "", "The model that the adapter was trained on.", aliases=("load_model",)
    )
    output: str = setting("", "The merged model to write: a .pth or .safetensors file.")
    dtype: str = setting(
        "auto",
        "Dtype of the output. auto is the base's, or a wider one if that would lose the update.",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    device: str = setting("cpu", "Where to compute: cpu, cuda or cuda:N.")

    def __post_init__(self) -> None:
        for name in ("base_model", "output"):
            if not getattr(self, name):
                raise UserError(f"Merging needs --{name}. Add it, with a path.")


def _check_alpha(alpha: float | None) -> None:
    if alpha is not None and not 0 < alpha < float("inf"):
        raise UserError(f"--lora_alpha {alpha:g} cannot scale an adapter. Give a number above 0.")

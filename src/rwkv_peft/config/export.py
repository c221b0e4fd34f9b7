"""Settings of `rwkv-peft export`."""

from dataclasses import dataclass
from pathlib import PurePath

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError

FORMAT_BY_SUFFIX = {".gguf": "gguf", ".st": "ai00", ".state": "ai00-state"}
_FORMATS = ("gguf", "hf", "ai00", "ai00-lora", "ai00-state", "lora")


@dataclass(frozen=True)
class ExportSettings:
    """Export"""

    output: str = setting("", "The file to write, or for hf the folder")
    format: str | None = setting(
        None,
        "gguf: llama.cpp. hf: a Hugging Face folder. ai00: a whole model for Ai00 and web-rwkv; "
        "ai00-lora, ai00-state: only the adapter or state. lora: PiSSA or MiSS as a plain LoRA. "
        "An --output that ends in .gguf, .st or .state needs none",
        choices=_FORMATS,
    )
    dtype: str = setting(
        "auto",
        "For gguf and hf. auto is fp16 for gguf and the base's for hf, or a wider one if that "
        "would lose the adapter's update",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    overwrite: bool = setting(False, "Replace an earlier export")

    def __post_init__(self) -> None:
        if not self.output:
            raise UserError("There is nowhere to export to. Add --output, such as model.gguf.")
        if self.target not in ("gguf", "hf") and self.dtype != "auto":
            always = "fp32" if self.target == "lora" else "fp16"
            if self.dtype != always:
                raise UserError(f"--format {self.target} is always {always}. Leave --dtype out.")

    @property
    def target(self) -> str:
        target = self.format or FORMAT_BY_SUFFIX.get(PurePath(self.output).suffix.lower())
        if target is None:
            raise UserError(
                f"The name {self.output} does not say what to write. "
                f"Add --format with one of: {', '.join(_FORMATS)}."
            )
        return target

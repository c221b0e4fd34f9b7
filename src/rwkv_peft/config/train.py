"""All the settings of a training run, and the defaults that depend on its method."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from rwkv_peft.config.data import DataSettings
from rwkv_peft.config.hardware import HardwareSettings
from rwkv_peft.config.method import MethodSettings
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.config.options import Option, build, options_of, suggestion, title_of
from rwkv_peft.config.run import RunSettings
from rwkv_peft.config.setting import Flag
from rwkv_peft.config.spellings import EXPERIMENT_HELP, SYNONYMS, Spellings, canonical
from rwkv_peft.errors import UserError

log = logging.getLogger(__name__)

# At the default rank and alpha, each rate moves a weight by some 2e-5 to 5e-5 a step. States
# start at zero and must reach values near 1.
RATES = {"lora": 2e-4, "pissa": 1e-4, "miss": 5e-5, "lisa": 5e-5, "full": 2e-5, "state": 0.1}
RATES["meft"] = 2e-4
NEW_MODEL_RATE = 6e-4
NEW_MODEL_BATCH = 16

_METHOD_DEFAULTS_HELP = {
    "lr_init": ", ".join(f"{rate:g} for {name}" for name, rate in RATES.items())
    + f", {NEW_MODEL_RATE:g} for a new model",
    "lr_final": "a tenth of --lr_init",
    "micro_bsz": f"{RunSettings.micro_bsz}; 1 for long context; {NEW_MODEL_BATCH} for a new model",
}


@dataclass(frozen=True)
class TrainSettings:
    """Everything that `rwkv-peft train` is told, in our own spelling."""

    model: ModelSettings
    method: MethodSettings
    data: DataSettings
    optimizer: OptimizerSettings
    hardware: HardwareSettings
    run: RunSettings

    def groups(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def flat(self) -> dict[str, Any]:
        """Every setting under its flag's name."""
        return {
            field.name: getattr(group, field.name)
            for group in self.groups()
            for field in fields(group)
        }


def train_settings(*layers: Mapping[str, Any]) -> TrainSettings:
    """Checked settings from layers of {flag: value} in any spelling. Later layers win."""
    values = canonical([checked_layer(layer.items()) for layer in layers])
    model, method = build(ModelSettings, values), build(MethodSettings, values)
    hardware = build(HardwareSettings, values)
    settings = TrainSettings(
        model=model,
        method=method,
        data=build(DataSettings, values),
        optimizer=build(OptimizerSettings, values),
        hardware=hardware,
        run=build(RunSettings, _method_defaults(values, model, method, hardware) | values),
    )
    _check_together(settings)
    return settings


def checked_layer(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Values by flag name, converted and checked as if typed. None asks for the default."""
    options = {
        name: option
        for group in train_options().values()
        for option in group
        for name in option.names
    }
    values: dict[str, Any] = {}
    for key, value in pairs:
        option = options.get(key.removeprefix("--"))
        if option is None:
            flat = " Settings are not grouped: put each flag's name at the top level."
            hint = suggestion(key, options) + (flat if isinstance(value, Mapping) else "")
            raise UserError(f"{key!r} is not a setting{hint}")
        if option.name in values:
            raise UserError(f"{option.name} is set twice. Keep one.")
        try:
            values[option.name] = None if value is None else option.convert(option.words(value))
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    return values


def train_options() -> dict[str, list[Option]]:
    """Every flag of `rwkv-peft train`, by the title of its group."""
    classes = (
        ModelSettings,
        DataSettings,
        MethodSettings,
        RunSettings,
        OptimizerSettings,
        HardwareSettings,
        Spellings,
    )
    groups = {title_of(cls): [_as_typed(option) for option in options_of(cls)] for cls in classes}
    groups["Experiments of the original, which no released model uses"] = [
        Option(name, int, False, None, Flag(text)) for name, text in EXPERIMENT_HELP.items()
    ]
    return groups


def _as_typed(option: Option) -> Option:
    """The option with the other spellings of its values, and the default that really applies."""
    if option.name in SYNONYMS:
        choices = (*(option.flag.choices or ()), *SYNONYMS[option.name])
        return replace(option, flag=replace(option.flag, choices=choices))
    if option.name in _METHOD_DEFAULTS_HELP:
        text = f"{option.flag.help} Default: {_METHOD_DEFAULTS_HELP[option.name]}."
        return replace(option, default=None, flag=replace(option.flag, help=text))
    return option


def _method_defaults(
    given: Mapping[str, Any],
    model: ModelSettings,
    method: MethodSettings,
    hardware: HardwareSettings,
) -> dict[str, Any]:
    usual = NEW_MODEL_RATE if model.from_scratch else RATES[method.name]
    rate = given.get("lr_init", max(usual, given.get("lr_final", 0)))
    # Rounded, or a tenth of 6e-4 is shown as 5.9999999999999995e-05.
    defaults = {"lr_init": rate, "lr_final": float(f"{rate / 10:.12g}")}
    if hardware.long_context:
        return defaults | {"micro_bsz": 1}
    return defaults | {"micro_bsz": NEW_MODEL_BATCH} if model.from_scratch else defaults


def _check_together(settings: TrainSettings) -> None:
    model, data, hardware, run = settings.model, settings.data, settings.hardware, settings.run
    if not data.data_file and data.data_type != "dummy" and run.my_pile_stage != 1:
        raise UserError(
            "There is nothing to train on. Add --data_file, as in: "
            "--load_model BASE.pth --data_file chats.jsonl --lora"
        )
    if model.from_scratch and not run.staged and not (model.n_layer and model.n_embd):
        raise UserError(
            "There is no model to train. Add --load_model BASE.pth to fine-tune one, "
            "or --n_layer and --n_embd to start a new one."
        )
    if hardware.chunk_ctx != HardwareSettings.chunk_ctx and not hardware.long_context:
        log.warning("--chunk_ctx has no effect without --train_type infctx.")
    if hardware.ds_bucket_mb != HardwareSettings.ds_bucket_mb and (
        "deepspeed" not in hardware.strategy
    ):
        log.warning("--ds_bucket_mb has no effect without a DeepSpeed --strategy.")

"""How the original and today's tutorials spell our settings, and their flags that do nothing."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rwkv_peft.config.method import ADAPTER_METHODS, MethodSettings
from rwkv_peft.config.options import options_of, suggestion
from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError

log = logging.getLogger(__name__)

Values = Mapping[str, Any]

# Further values of our own flags, and what each means. `--peft state` also sets state_tune.
SYNONYMS = {
    "peft": {"state": "none", "bone": "miss", "disha": "miss"},
    "op": {"fla": "triton"},
}
_SWITCHES = {"lora": "lora", "PISSA": "pissa", "LISA": "lisa"}

# flag: (the methods that read it, {its JSON key: our setting})
_MISS_KEYS = {"mode": "mode", "load": "lora_load", "r": "lora_r"}
_LORA_KEYS = {"lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_JSON_FLAGS: dict[str, tuple[Sequence[str], dict[str, str]]] = {
    "lora_config": (["lora"], {"lora_load": "lora_load", "lora_r": "lora_r", **_LORA_KEYS}),
    "pissa_config": (
        ["pissa"],
        {
            "pissa_load": "lora_load",
            "pissa_init": "pissa_init",
            "pissa_r": "lora_r",
            "svd_niter": "svd_niter",
        },
    ),
    "lisa_config": (["lisa"], {"lisa_r": "lisa_r", "lisa_k": "lisa_k"}),
    "miss_config": (["miss"], _MISS_KEYS),
    "disha_config": (["miss"], _MISS_KEYS),
    "bone_config": (["miss"], {f"bone_{key}": name for key, name in _MISS_KEYS.items()}),
    "peft_config": (ADAPTER_METHODS, {"r": "lora_r", **_LORA_KEYS}),
}
# "mode" is what the original's default --miss_config holds.
_MISS_MODES = ("bone", "miss", "disha", "mode")


def _json_flag(name: str) -> str:
    return setting("", f"JSON with any of: {', '.join(_JSON_FLAGS[name][1])}.")


@dataclass(frozen=True)
class Spellings:
    """Other spellings, from the original and the RWKV tutorials"""

    lora: bool = setting(False, "--peft lora.")
    PISSA: bool = setting(False, "--peft pissa, with or without --lora.")
    LISA: bool = setting(False, "--peft lisa.")
    train_type: str | None = setting(
        None,
        "state and states mean --state_tune; infctx means --long_context.",
        choices=("none", "state", "states", "infctx"),
        if_repeated="To tune states on long context, write --state_tune --long_context",
    )
    fla: bool = setting(False, "--op triton.")
    pissa_load: str = setting("", "--lora_load, for PiSSA.")
    lora_config: str = _json_flag("lora_config")
    pissa_config: str = _json_flag("pissa_config")
    lisa_config: str = _json_flag("lisa_config")
    miss_config: str = _json_flag("miss_config")
    disha_config: str = _json_flag("disha_config")
    bone_config: str = _json_flag("bone_config")
    peft_config: str = _json_flag("peft_config")


# flag: (what it switched on in the original, the values that leave that off)
_EXPERIMENTS = {
    "pre_ffn": ("a channel mix in place of the first time mix", (0,)),
    "head_qk": ("a copying head", (0,)),
    "tiny_att_dim": ("a small attention layer", (0,)),
    "tiny_att_layer": ("a small attention layer", (-999,)),
    "my_pos_emb": ("position embeddings", (0,)),
    "my_qa_mask": ("the Pile's question masks", (0,)),
    "my_pile_version": ("a list of Pile shards", (1,)),
    "my_pile_shift": ("an offset into the Pile", (-1, 0)),
    "my_pile_edecay": ("a shorter decay of the rate", (0,)),
    "my_random_steps": ("extra random samples", (0,)),
    "my_ffn_shift": ("another token shift", (1,)),
    "my_att_shift": ("another token shift", (1,)),
    "load_partial": ("loading a checkpoint with missing tensors", (0,)),
    "head_size_divisor": ("another epsilon in ln_x", (8,)),
}
EXPERIMENT_HELP = {
    name: f"Was {what}. Only {' or '.join(map(str, usual))} is accepted."
    for name, (what, usual) in _EXPERIMENTS.items()
}


def canonical(layers: Sequence[Values]) -> dict[str, Any]:
    """Our settings from layers of flags in any spelling. Later layers win; None means the default.

    Within one layer, two spellings that disagree are refused.
    """
    method, tunes_state = "none", False
    for layer in layers:
        method, tunes_state = _chosen_method(layer, method, tunes_state)
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= _translate(layer, method)
    merged["peft"] = method
    if tunes_state:
        merged["state_tune"] = True
    values = {name: value for name, value in merged.items() if value is not None}
    _check_experiments(values)
    return values


def _chosen_method(layer: Values, earlier: str, tunes_state: bool) -> tuple[str, bool]:
    """The method after this layer, and whether it was named by `--peft state`."""
    named = {f"--{flag}": method for flag, method in _SWITCHES.items() if layer.get(flag)}
    peft = layer.get("peft")
    if "peft" in layer and not (peft == "state" and named):
        named[f"--peft {peft}"] = SYNONYMS["peft"].get(peft or "", peft or "none")
    if not named:
        dropped = any(layer.get(flag) is False for flag in _SWITCHES if _SWITCHES[flag] == earlier)
        return "none" if dropped else earlier, tunes_state and "state_tune" not in layer
    methods = set(named.values())
    if methods == {"lora", "pissa"}:
        methods = {"pissa"}
    if len(methods) > 1:
        raise UserError(f"{' and '.join(named)} name different methods. Keep one.")
    return methods.pop(), peft == "state"


def _translate(layer: Values, method: str) -> dict[str, Any]:
    spelled = {option.name for option in options_of(Spellings)}
    values = {
        name: SYNONYMS[name].get(value, value) if name in SYNONYMS else value
        for name, value in layer.items()
        if name not in spelled
    }
    sources = {name: f"--{name}" for name in values}
    for flag, name, value in _meanings(layer, method):
        # Every example of the original passes the placeholder `--lora_load rwkv-0`.
        if values.get(name) not in (None, "", "rwkv-0", value):
            raise UserError(
                f"{flag} sets {name} to {value}, but {sources[name]} sets it to {values[name]}. "
                "Keep one."
            )
        values[name], sources[name] = value, flag
    if layer.get("train_type"):
        return {"state_tune": False, "long_context": False} | values
    return values


def _meanings(layer: Values, method: str) -> Iterator[tuple[str, str, Any]]:
    """(flag, our setting, its value) for each other spelling in the layer."""
    if layer.get("train_type") in ("state", "states"):
        yield "--train_type", "state_tune", True
    if layer.get("train_type") == "infctx":
        yield "--train_type", "long_context", True
    if layer.get("fla") and layer.get("accelerator") == "cpu":
        log.warning("--fla has no effect with --accelerator cpu: the kernels run on GPUs.")
    elif layer.get("fla"):
        yield "--fla", "op", "triton"
    if layer.get("pissa_load"):
        if method != "pissa":
            raise UserError("--pissa_load continues a PiSSA run. Add --peft pissa, or drop it.")
        yield "--pissa_load", "lora_load", layer["pissa_load"]
    for flag, (methods, keys) in _JSON_FLAGS.items():
        if not layer.get(flag):
            continue
        given = _read_json_flag(flag, layer[flag], keys)
        if method in methods:
            yield from ((f"--{flag}", name, value) for name, value in given.items())
        else:
            log.warning("--%s has no effect without --peft %s.", flag, " or ".join(methods))


def _read_json_flag(flag: str, text: str, keys: Mapping[str, str]) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        example = json.dumps({key: 8 for key in keys if key.split("_")[-1] == "r"})
        raise UserError(
            f"--{flag} {text!r} is not a JSON object. Put it in single quotes, like '{example}'."
        )
    options = {option.name: option for option in options_of(MethodSettings)}
    values = {}
    for key, value in given.items():
        if key not in keys:
            raise UserError(
                f"--{flag} has no key {key!r}{suggestion(key, keys)} It takes {', '.join(keys)}."
            )
        if keys[key] == "mode":
            _check_miss_mode(flag, value)
        elif value not in ("", None):
            try:
                values[keys[key]] = options[keys[key]].convert([str(value)])
            except UserError as error:
                raise UserError(f"--{flag}: {key}: {error}") from None
    return values


def _check_miss_mode(flag: str, mode: Any) -> None:
    if mode not in _MISS_MODES:
        raise UserError(f'--{flag}: the mode {mode} is not supported. Use "bone".')


def _check_experiments(values: Values) -> None:
    given = [name for name in _EXPERIMENTS if name in values]
    for name in given:
        what, usual = _EXPERIMENTS[name]
        if values[name] not in usual:
            raise UserError(
                f"--{name} {values[name]} asks for {what}, which no released model uses and "
                "which is not supported. Leave the flag out."
            )
    if given:
        flags = ", ".join(f"--{name}" for name in given)
        log.info("No effect, as no released model uses the feature: %s.", flags)

"""From typed text to a setting's value. Flags and configuration files share these converters."""

import difflib
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from rwkv_peft.config.setting import Flag
from rwkv_peft.errors import UserError

_PATH_ENDINGS = ("_file", "_dir", "_model", "_load", "_init", "adapter", "output")
_PLAIN = (str, int, float, Path)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


@dataclass(frozen=True)
class Option:
    """One field of a settings class, as users see it."""

    name: str
    kind: type
    many: bool
    default: Any
    flag: Flag

    @property
    def names(self) -> list[str]:
        """The name and its aliases, without dashes."""
        return [self.name, *(alias.lstrip("-") for alias in self.flag.aliases)]

    @property
    def is_path(self) -> bool:
        return self.kind is str and self.name.endswith(_PATH_ENDINGS)

    def words(self, value: Any) -> list[str]:
        """What would be typed after the flag, for a value from a file or a program."""
        if isinstance(value, Mapping) and self.name.endswith(("_config", "mask_id")):
            return [json.dumps(value)]
        # `grad_cp: true` is clear. `wandb: false` must not name a project.
        switch = self.kind is bool or {"0", "1"} <= set(map(str, self.flag.choices or ()))
        if isinstance(value, bool) and switch:
            return [str(int(value))]
        items = value if isinstance(value, list | tuple) and self.many else [value]
        if any(isinstance(item, bool) or not isinstance(item, _PLAIN) for item in items):
            several = ", or a list of such" if self.many else ""
            shown = json.dumps(value, default=repr)
            raise UserError(f"takes {_WANTED[self.kind]}{several}, not {shown}.")
        return [str(item) for item in items]

    def convert(self, words: Sequence[str]) -> Any:
        """The checked value of `words`. The caller adds to an error where they stood."""
        if not self.many:
            if len(words) != 1:
                raise UserError(f"takes one value, not {len(words)}")
            return self._convert_word(words[0])
        if self.flag.choices:
            # att,ffn and att ffn, and the tutorials' ["time", "ln"]
            words = re.findall(r"""[^\s,\[\]"']+""", " ".join(words))
        return tuple(self._convert_word(word) for word in words)

    def _convert_word(self, word: str) -> Any:
        if self.is_path and word.startswith("~/"):
            # No shell expands it in a file, or after the = of a flag. A Path would drop its last /.
            return str(Path.home()) + word[1:]
        choices, minimum, maximum = self.flag.choices, self.flag.minimum, self.flag.maximum
        kind = int if self.flag.point_matters and word.isdecimal() else self.kind
        value = _CONVERTERS[kind](word.strip().lower() if choices else word)
        if choices and value not in choices:
            names = [str(choice) for choice in choices]
            raise UserError(f"{word!r} is not one of {', '.join(names)}{suggestion(word, names)}")
        if minimum is not None and value < minimum:
            raise UserError(f"must be at least {minimum}, not {word}")
        if maximum is not None and value > maximum:
            raise UserError(f"must be at most {maximum}, not {word}")
        return value


def options_of(settings_class: Any) -> list[Option]:
    """The fields of a settings dataclass that have a flag."""
    hints = typing.get_type_hints(settings_class)
    options = []
    for field in fields(settings_class):
        if "flag" not in field.metadata:
            continue
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            (kind,) = (part for part in typing.get_args(kind) if part is not types.NoneType)
        many = typing.get_origin(kind) is tuple
        if many:
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is typing.Literal:
            kind = type(typing.get_args(kind)[0])
        default = None if field.default is MISSING else field.default
        options.append(Option(field.name, kind, many, default, field.metadata["flag"]))
    return options


def title_of(settings_class: type) -> str:
    """The heading of a group of flags: the first line of the class's docstring."""
    return (inspect.getdoc(settings_class) or "").splitlines()[0].rstrip(".")


def build[Settings](settings_class: type[Settings], values: Mapping[str, Any]) -> Settings:
    """An instance with those of `values` that are its own, and defaults for the rest."""
    names = [option.name for option in options_of(settings_class)]
    return settings_class(**{name: values[name] for name in names if name in values})


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a sentence about a misspelt `word`: the nearest known one, if any is near."""
    by_spelling = {name.lower(): name for name in known}
    spelling = word.lower().replace("-", "_")
    near = [name for name in by_spelling if name == spelling]
    near = near or [name for name in by_spelling if spelling and name.startswith(spelling)][:3]
    near = near or difflib.get_close_matches(spelling, by_spelling, n=1)
    if not near:
        return "."
    return f". Did you mean {' or '.join(prefix + by_spelling[name] for name in near)}?"


def _truth(word: str) -> bool:
    if word.lower() not in _TRUTH:
        raise UserError(f"{word!r} is not a switch's value: write 1 or 0 (or true or false)")
    return _TRUTH[word.lower()]


def _real(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{word!r} is not a number: write it like 0.0001 or 1e-4")
    return value


def _whole(word: str) -> int:
    try:
        return int(word.removesuffix(".0"))
    except ValueError:
        # Token counts are typed as 1.5e9. "1.024" may be a thousands mark, so it needs the "e".
        if "e" in word.lower() and word[0].isdigit() and _real(word).is_integer():
            return int(float(word))
    raise UserError(f"{word!r} is not a whole number: write it like 4096")


_CONVERTERS: dict[type, Any] = {bool: _truth, int: _whole, float: _real, str: str}

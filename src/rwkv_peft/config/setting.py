"""How a dataclass field describes its flag, so that parsers and the reference follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Flag:
    """The command-line side of a setting. The flag is `--<field name>`; its type is the field's."""

    help: str
    choices: Sequence[Any] | None = None
    aliases: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    if_repeated: str = ""  # advice that refuses a second value, which would otherwise win
    point_matters: bool = False  # whether a float flag keeps 1 an int, apart from 1.0


def setting[T](default: T, help: str, **flag: Any) -> T:
    """A field of a settings dataclass. `flag` takes the other fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **flag)})

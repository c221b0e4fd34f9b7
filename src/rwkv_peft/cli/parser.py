"""argparse parsers built from the settings classes."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from rwkv_peft.config.options import Option, build, options_of, suggestion, title_of
from rwkv_peft.errors import UserError

_PLACEHOLDERS = {bool: "0|1", int: "N", float: "X", str: "TEXT"}


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, suggests spellings, and reports a mistake as one `UserError`."""

    def __init__(self, **keywords: Any) -> None:
        keywords.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        super().__init__(**{**keywords, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        ending = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message}{ending} See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse would first complain that the flag which was meant is missing.
        if args and self._subparsers is None:
            self._refuse_unknown_flags(args)
        return super().parse_known_args(args, namespace)

    def _refuse_unknown_flags(self, words: Sequence[str]) -> None:
        known = self._option_string_actions
        for word in words:
            if word == "--":
                return
            flag = word.partition("=")[0]
            if flag.startswith("--") and " " not in flag and flag not in known:
                names = [name[2:] for name in known if name.startswith("--")]
                self.error(f"unknown flag {flag}{suggestion(flag[2:], names, '--')}")


class _Convert(argparse.Action):
    def __init__(self, option: Option, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.option = option

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        try:
            value = self.option.convert([values] if isinstance(values, str) else values)
        except UserError as error:
            parser.error(f"{option_string}: {error}")
        if self.option.flag.if_repeated and getattr(namespace, self.dest, value) != value:
            parser.error(f"{option_string} is given twice. {self.option.flag.if_repeated}")
        if self.option.many and not self.option.flag.choices:
            value = getattr(namespace, self.dest, ()) + value
        setattr(namespace, self.dest, value)


def add_settings(
    parser: argparse.ArgumentParser, settings_class: type, *, only: Iterable[str] | None = None
) -> None:
    """Add a group with a flag for each field, or for `only` these."""
    options = options_of(settings_class)
    if only is not None:
        wanted = set(only)
        options = [option for option in options if option.name in wanted]
    add_options(parser, title_of(settings_class), options)


def add_options(parser: argparse.ArgumentParser, title: str, options: Iterable[Option]) -> None:
    """Add a group of flags. One that is not typed leaves no attribute on the parsed arguments."""
    group = parser.add_argument_group(title)
    for option in options:
        group.add_argument(
            *flags_of(option),
            action=_Convert,
            option=option,
            dest=option.name,
            nargs="+" if option.many else "?" if option.kind is bool else None,
            const="1" if option.kind is bool else None,
            default=argparse.SUPPRESS,
            metavar=placeholder(option),
            help=explanation(option).replace("%", "%%"),
        )


def read_settings[Settings](args: argparse.Namespace, settings_class: type[Settings]) -> Settings:
    """The settings that `args` gives, with the class's defaults for the rest."""
    return build(settings_class, vars(args))


def flags_of(option: Option) -> list[str]:
    """Every way to type the flag."""
    return [f"-{name}" if len(name) == 1 else f"--{name}" for name in option.names]


def placeholder(option: Option) -> str:
    """What stands for the value in the help."""
    if option.flag.choices and option.kind is str:
        return "NAME"
    if option.is_path:
        return "PATH"
    return _PLACEHOLDERS[option.kind]


def explanation(option: Option) -> str:
    """The flag's help, then its choices and its default."""
    sentences = [option.flag.help.rstrip(".")]
    if option.flag.choices:
        listed = ", ".join(str(choice) for choice in option.flag.choices)
        sentences.append(f"{'Any' if option.many else 'One'} of: {listed}")
    default = option.default
    if default not in (None, "", ()) and default is not False:
        shown = ",".join(default) if option.many else int(default) if default is True else default
        sentences.append(f"Default: {shown}")
    return ". ".join(sentences) + "."

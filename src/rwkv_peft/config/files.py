"""Configuration files: flat YAML or JSON mappings from a flag's name to its value."""

import json
from pathlib import Path
from typing import Any

import yaml

from rwkv_peft.config.options import Option, options_of, title_of
from rwkv_peft.config.train import TrainSettings, checked_layer
from rwkv_peft.errors import UserError

MAX_BYTES = 256 * 1024

# These say what to do this once. Saved, they would make a rerun delete or skip its work.
_NOT_SAVED = ("resume", "overwrite", "dry_run")
SETTINGS_HEADER = "# This run's settings. To repeat it: rwkv-peft train -c FILE --proj_dir NEW\n"

# A mapping, as (key, value) in the file's order. Numbers stay text until a flag converts them.
Pairs = tuple[tuple[str, Any], ...]


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings by flag name, converted and checked as if typed. Null gives None."""
    pairs = _read_pairs(path)
    try:
        return checked_layer(
            (key, dict(value) if isinstance(value, tuple) else value) for key, value in pairs
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def settings_text(settings: TrainSettings) -> str:
    """A configuration file that repeats the run, from any working directory."""
    sections = [SETTINGS_HEADER]
    for group in settings.groups():
        values = {
            option.name: _saved(option, getattr(group, option.name))
            for option in options_of(type(group))
            if option.name not in _NOT_SAVED and getattr(group, option.name) is not None
        }
        text = yaml.dump(
            values, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=MAX_BYTES
        )
        sections.append(f"# {title_of(type(group))}\n{text}")
    return "\n".join(sections)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break as it was.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _read_pairs(path: Path) -> Pairs:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path after -c.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 1024} KB, so it is not a configuration.")
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if language == "JSON":
            top = json.loads(content, object_pairs_hook=tuple, parse_int=str, parse_float=str)
        else:
            node = yaml.compose(content, yaml.SafeLoader)
            top = None if node is None else _plain(node, depth=2)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = _reason(error)
        raise UserError(f"{path} is not {language} in UTF-8: {reason}. Correct the file.") from None
    if not isinstance(top, tuple):
        raise UserError(f'{path} does not map flags to values. Write them like "lora_r": 16.')
    return top


def _reason(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).splitlines()[0]


def _plain(node: yaml.Node, depth: int) -> Any:
    """As `json.loads` gives it above. YAML's own numbers would make 1e-4 text and 010 eight."""
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":bool"):
            return node.value.lower() in ("true", "yes", "on")
        # A value that was forgotten is not a request for the default.
        return None if node.tag.endswith(":null") and node.value else node.value
    if depth == 0:
        return []
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth - 1) for item in node.value]
    return tuple((str(_plain(key, 0)), _plain(item, depth - 1)) for key, item in node.value)


def _saved(option: Option, value: Any) -> Any:
    if isinstance(value, tuple):
        return [_saved(option, item) for item in value]
    if option.name == "proj_dir" or (
        (option.is_path or option.name == "tokenizer") and _names_a_file(value)
    ):
        # A closing slash tells a folder from a binidx prefix.
        return str(Path(value).absolute()) + "/" * value.endswith("/")
    return value


def _names_a_file(value: str) -> bool:
    """Not hf://..., a tokenizer's name or a placeholder. binidx is named without its suffix."""
    if value in ("", "0", "rwkv-0", "world", "neox", "bytes", "chars"):
        return False
    return "://" not in value

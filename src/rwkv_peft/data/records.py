"""Turns a record of any known shape into a document."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from rwkv_peft.data.chat import ASSISTANT, SYSTEM, USER, Document, Turn, render


class RecordError(Exception):
    """What is wrong with a record, and the fix. The reader adds where it is."""


# The fields of each shape. A record has the first shape whose fields it has.
_SHAPES = (
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
    ("conversation",),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("query", "response"),
    ("input", "output"),
    ("user", "assistant"),
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), ASSISTANT),
}
# What an answer depends on, beside its prompt.
_MATERIAL = ("input", "context")
_PICTURES = ("image", "images")
# A list of messages in a table's cell: as JSON, or as pandas writes it.
_MESSAGES_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']).*\}}\s*\]\s*""",
    re.DOTALL | re.IGNORECASE,
)
_LISTS = ("messages", "conversations", "conversation")


@lru_cache(maxsize=1024)
def field_name(spelling: str) -> str:
    return spelling.strip().casefold()


class RecordParser:
    """`sft_field` names the fields to read. Without it, each record is known by its fields."""

    def __init__(self, sft_field: Sequence[str]) -> None:
        self._named = tuple(map(field_name, sft_field))
        self._shapes = (self._named,) if sft_field else _SHAPES

    def shape(self, names: Collection[str]) -> tuple[str, ...] | None:
        for shape in self._shapes:
            if shape[0] in names and shape[-1] in names:
                return shape
        return None

    def columns(self, names: Collection[str]) -> set[str]:
        """Those of `names` that can matter to a document."""
        return set(names) & {"system", "history", *_MATERIAL}.union(*self._shapes)

    def parse(self, record: object) -> Document:
        fields = _fields(record, "the record")
        shape = self.shape(fields)
        if shape is None:
            raise RecordError(self.describe_missing(fields))
        if _is_blank(fields[shape[0]]) and _is_blank(fields[shape[-1]]):
            # In a table of several shapes, a row leaves the others' cells empty.
            shape = self.shape([name for name in fields if not _is_blank(fields[name])]) or shape
        if self._named:
            fields = {name: fields[name] for name in shape}
        first = fields[shape[0]]
        if len(shape) == 2:
            turns = _exchange(fields, *shape)
        elif shape[0] not in _LISTS and not self._is_conversation(first):
            return Document(_text(first, shape[0]))
        else:
            turns = _conversation(fields, shape[0])
        if fields.get("system") and not (turns and turns[0].role == SYSTEM):
            turns.insert(0, Turn(SYSTEM, _text(fields["system"], "system")))
        document = render(turns)
        if any(map(fields.get, _PICTURES)) and "<image>" in document.text:
            raise RecordError("it is about an image. Only text can be trained on: remove it.")
        return document

    def _is_conversation(self, value: object) -> bool:
        return bool(self._named) and (isinstance(value, list) or _spells_messages(value))

    def describe_missing(self, names: Collection[str]) -> str:
        found = f"it has {', '.join(repr(name[:40]) for name in list(names)[:10]) or 'no values'}"
        for shape in self._shapes:
            missing = [name for name in shape if name not in names]
            if self._named or len(missing) < len(shape):
                return (
                    f"the field {missing[0]!r} is missing or null ({found}). "
                    "Add it, or name the prompt and answer fields with --sft_field."
                )
        return (
            f"no known field is there ({found}). A record needs text, messages, conversations, "
            "instruction and output, or prompt and completion; or name yours with --sft_field."
        )


def _fields(value: object, what: str) -> dict[str, Any]:
    """Names in any letter case. A null is no value, as in a table whose rows differ in shape."""
    if not isinstance(value, dict):
        raise RecordError(f"{what} is {_kind(value)}. It must be an object with named fields.")
    fields = {field_name(name): item for name, item in value.items() if item is not None}
    if len(fields) < len(value):
        # Of two spellings of one name, ours is the field and the other is an extra key.
        fields.update((name, value[name]) for name in list(fields) if value.get(name) is not None)
    return fields


def _conversation(fields: Mapping[str, Any], name: str) -> list[Turn]:
    turns = _messages(fields[name], name)
    if turns and turns[-1].role == USER and (last := fields.get("response")):
        turns.append(Turn(ASSISTANT, _text(last, "response")))
    return turns


def _exchange(fields: Mapping[str, Any], prompt: str, answer: str) -> list[Turn]:
    turns = _history(fields["history"]) if "history" in fields else []
    # On one side alone, such text is what the model is to read or write.
    both_spelt = _spells_messages(fields[prompt]) and _spells_messages(fields[answer])
    if both_spelt or prompt in _LISTS or _is_messages(fields[prompt]):
        turns += _messages(fields[prompt], prompt, counts=False)
    else:
        turns.append(Turn(USER, _question(fields, prompt, answer)))
    if both_spelt or _is_messages(fields[answer]):
        return turns + _messages(fields[answer], answer)
    return [*turns, Turn(ASSISTANT, _text(fields[answer], answer))]


def _question(fields: Mapping[str, Any], prompt: str, answer: str) -> str:
    """The prompt, then its material. Only Alpaca's never holds that material already."""
    question = _text(fields[prompt], prompt).strip()
    for name in _MATERIAL:
        value = fields.get(name)
        if name in (prompt, answer) or value is None:
            continue
        is_alpaca = (prompt, name) == ("instruction", "input")
        if is_alpaca or (isinstance(value, str) and value.strip() not in question):
            question = f"{question}\n{_text(value, name).strip()}".strip()
    return question


def _listed(value: object, name: str) -> object:
    """A table's cell holds a list as JSON."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", ""):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{name!r} is broken JSON ({error}). Write it as a JSON list.") from None


def _history(value: object) -> list[Turn]:
    """Alpaca's earlier exchanges. What is no list is an extra key."""
    if isinstance(value, str) and re.match(r"\s*\[\s*[\[{(]", value):
        value = _listed(value, "history")
    if not isinstance(value, list):
        return []
    if _is_messages(value):
        return _messages(value, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise RecordError("'history' is not a list of [prompt, answer] pairs. Fix or remove it.")
    return [
        Turn(role, _text(content, "history"))
        for pair in value
        for role, content in zip((USER, ASSISTANT), pair, strict=True)
    ]


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _spells_messages(value: object) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.fullmatch(value))


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and (not value or value.isspace())


def _messages(value: object, name: str, counts: bool = True) -> list[Turn]:
    value = _listed(value, name)
    if not isinstance(value, list):
        raise RecordError(f"{name!r} is {_kind(value)}. It must be a list of messages.")
    turns = []
    for number, message in enumerate(value, 1):
        try:
            turns.append(_turn(message, counts))
        except RecordError as error:
            raise RecordError(f"in message {number} of {name!r}, {error}") from None
    return turns


def _turn(message: object, counts: bool) -> Turn:
    # Millions of messages have just this form, and need none of the care below.
    if type(message) is dict and len(message) == 2:
        role, content = message.get("role"), message.get("content")
        if type(role) is type(content) is str and role in _ROLES:
            return Turn(_ROLES[role], content, counts)
    fields = _fields(message, "the message")
    speaker = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if fields.get("tool_calls") or fields.get("function_call"):
        raise RecordError(
            "there is a tool call, for which RWKV's chat format has no place. Write it as text "
            "in 'content', or remove the record."
        )
    if speaker is None or content is None:
        missing = "'role' (or 'from')" if speaker is None else "'content' (or 'value')"
        raise RecordError(f"the field {missing} is missing or null. Add it.")
    role = _ROLES.get(field_name(str(speaker)))
    if role is None:
        raise RecordError(
            f"the role {str(speaker)[:40]!r} is unknown. Use system, user or assistant."
        )
    if isinstance(content, list):
        content = "\n".join(map(_content_part, content))
    text = _text(content, "content").lstrip()
    if (thought := fields.get("reasoning_content")) and not text.startswith("<think>"):
        text = f"<think>{_text(thought, 'reasoning_content').strip()}</think>\n{text}"
    return Turn(role, text, counts and fields.get("weight") not in (0, "0.0"))


def _content_part(part: object) -> str:
    fields = _fields(part, "a part of the content")
    if "text" not in fields:
        raise RecordError("a part of the content has no 'text'. Only text can be trained on.")
    return _text(fields["text"], "text")


def _text(value: object, name: str) -> str:
    if isinstance(value, str):
        return value
    # NaN, which is not equal to itself, is how pandas writes a missing value.
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise RecordError(f"the field {name!r} is {_kind(value)}. It must be text.")


def _kind(value: object) -> str:
    kinds = {list: "a list", dict: "an object", str: "a string", type(None): "null"}
    return kinds.get(type(value)) or repr(value)[:40]

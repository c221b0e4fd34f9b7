"""RWKV's chat format: `System: ...`, `User: ...` and `Assistant: ...`, joined by a blank line."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

SYSTEM, USER, ASSISTANT = "System", "User", "Assistant"
TURN_SEPARATOR = "\n\n"


class Turn(NamedTuple):
    role: str  # SYSTEM, USER or ASSISTANT
    content: str
    counts: bool = True  # False for an assistant's turn that is only context


class Document(NamedTuple):
    """`answers` holds the start and stop, in UTF-8 bytes, of each part of `text` that counts.

    It is None for plain text. A stop beyond the text takes in the end token.
    """

    text: str
    answers: Sequence[int] | None = None


def render(turns: Iterable[Turn]) -> Document:
    """An answer runs from after `Assistant:` through the blank line or end token that ends it."""
    parts, answers, position = [], [], 0
    for role, content, counts in turns:
        content = content.replace("\r\n", "\n").strip() if "\r" in content else content.strip()
        part = f"{role}: {content}" if content else f"{role}:"
        stop = position + (len(part) if part.isascii() else len(part.encode()))
        stop += len(TURN_SEPARATOR)
        if role == ASSISTANT and counts and content:
            answers += [position + len(role) + 1, stop]
        parts.append(part)
        position = stop
    return Document(TURN_SEPARATOR.join(parts), answers)


def render_prompt(turns: Iterable[Turn]) -> str:
    """The text after which a model gives its next answer.

    It ends in `Assistant:` with no space, because the space belongs to the answer's first token.
    """
    return render([*turns, Turn(ASSISTANT, "")]).text

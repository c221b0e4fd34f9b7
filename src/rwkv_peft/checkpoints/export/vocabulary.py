"""What an exported model says about its text: the tokens, and how a chat is laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

END_NAME = "<|endoftext|>"

# The format of data.chat. Without Jinja, llama.cpp recognises it by the word in the comment.
CHAT_TEMPLATE = (
    "{#- rwkv-world -#}"
    "{%- for message in messages -%}"
    "{{- message['role'] | capitalize -}}: {{ message['content'] | trim -}}{{- '\\n\\n' -}}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}Assistant:{%- endif -%}"
)


@dataclass(frozen=True)
class Vocabulary:
    """`pieces` has each token's bytes, and none for the end token and unused ids.

    Text is encoded by the longest match of pieces, unless there is a `tokenizer_json`.
    """

    pieces: Sequence[bytes]
    end_token: int | None
    tokenizer_json: str | None = None
    own_files: Mapping[str, str] = field(default_factory=dict)  # what we read it back from

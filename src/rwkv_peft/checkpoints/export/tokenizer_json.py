"""A longest-match vocabulary, such as World's, as a plain `tokenizer.json`.

The library has no such model that runs in linear time. So one regular expression, shaped as the
vocabulary's trie, cuts the text into tokens, and the model only looks each one up.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gguf.vocab import bytes_to_unicode

from rwkv_peft.checkpoints.export.vocabulary import END_NAME, Vocabulary

_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def longest_match_json(vocabulary: Vocabulary) -> str:
    spell = bytes_to_unicode()
    ids = {
        "".join(spell[byte] for byte in piece): token
        for token, piece in enumerate(vocabulary.pieces)
        if piece
    }
    splitter = _splitter(ids)
    added = []
    if vocabulary.end_token is not None:
        ids[END_NAME] = vocabulary.end_token
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append({"id": vocabulary.end_token, "content": END_NAME, "special": True, **plain})
    specification = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": splitter,
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": END_NAME},
        "decoder": _BYTE_LEVEL,
    }
    return json.dumps(specification, ensure_ascii=False)


def is_longest_match(specification: dict[str, Any]) -> bool:
    """Whether this parsed tokenizer.json is one that `longest_match_json` writes."""
    model = specification["model"]
    if model.get("type") != "WordLevel":
        return False
    return bool(specification.get("pre_tokenizer") == _splitter(model["vocab"].keys() - {END_NAME}))


def _splitter(words: Iterable[str]) -> dict[str, Any]:
    pattern = {"Regex": _longest_of(sorted(words))}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [_BYTE_LEVEL, split]}


def _longest_of(words: Sequence[str]) -> str:
    """A pattern for the longest of these sorted words that the text starts with."""
    branches = [
        re.escape(first) + _longest_of([word[1:] for word in group])
        for first, group in itertools.groupby(filter(None, words), key=lambda word: word[0])
    ]
    if words[0]:
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
    # A word ends here: it is the match only if no longer one is.
    return f"(?:{'|'.join(branches)})?" if branches else ""

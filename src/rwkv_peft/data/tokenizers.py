"""The tokenizers of RWKV models behind one interface, and the choice between them."""

import ast
import codecs
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import distribution
from operator import itemgetter
from pathlib import Path
from typing import cast

import numpy as np
from daachorse import MATCH_KIND_LEFTMOST_LONGEST, DoubleArrayAhoCorasick

from rwkv_peft.checkpoints.record import AdapterRecord
from rwkv_peft.data.corpus import Ints
from rwkv_peft.errors import UserError
from rwkv_peft.paths import user_path

VOCABULARY_FILE = "vocab.json"
WORLD_VOCAB_SIZE = 65536
_NEOX_REPOSITORY = "EleutherAI/gpt-neox-20b"
# Pile models are released with 50277 rows, and are often padded to a multiple of 64.
KNOWN_VOCAB_SIZES = {256: "bytes", 50277: "neox", 50304: "neox", WORLD_VOCAB_SIZE: "world"}
_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer(ABC):
    name: str
    vocab_size: int
    end_token: int | None = 0  # closes a document; a vocabulary of characters may have none
    multithreaded = False  # whether `encode_batch` uses every core by itself

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[Ints]: ...

    @abstractmethod
    def _read_pieces(self) -> list[bytes]: ...

    @cached_property
    def identity(self) -> str:
        """Equal for tokenizers that encode alike."""
        return self.name

    @cached_property
    def pieces(self) -> list[bytes]:
        """The UTF-8 bytes of each token; none for the end token and for unused ids."""
        pieces = self._read_pieces()
        if self.end_token is not None:
            pieces[self.end_token] = b""
        return pieces

    @cached_property
    def piece_lengths(self) -> Ints:
        return np.array([len(piece) for piece in self.pieces], np.int64)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with no end token."""
        if re.search("[\ud800-\udfff]", text):
            raise UserError("The text is not valid UTF-8. Set the terminal or the file to UTF-8.")
        return cast(list[int], self.encode_batch([text])[0].tolist())

    def decode(self, tokens: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        decoder = self.stream_decoder()
        return "".join(map(decoder.step, tokens)) + decoder.finish()

    def stream_decoder(self) -> "StreamDecoder":
        return StreamDecoder(self.pieces)


class StreamDecoder:
    """Turns tokens into text one at a time, holding a character back until it is complete."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        # A model may have more rows than its tokenizer has tokens.
        return self._utf8.decode(self._pieces[token]) if token < len(self._pieces) else ""

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class Bytes(Tokenizer):
    name = "bytes"
    vocab_size = 256

    def encode_batch(self, texts: list[str]) -> list[Ints]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _read_pieces(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)]


class World(Tokenizer):
    """Each token is the longest piece that the remaining bytes begin with."""

    name = "world"
    vocab_size = WORLD_VOCAB_SIZE

    def __init__(self) -> None:
        # Every byte is a piece, so matches leave no gaps. Ids without one get what UTF-8 never has.
        patterns = [piece or b"\xff%d" % token for token, piece in enumerate(self.pieces)]
        self._matches = DoubleArrayAhoCorasick(patterns, MATCH_KIND_LEFTMOST_LONGEST).find

    def encode_batch(self, texts: list[str]) -> list[Ints]:
        found = (self._matches(text.encode()) for text in texts)  # (start, end, token)
        return [np.fromiter(map(itemgetter(2), each), np.int32, len(each)) for each in found]

    def _read_pieces(self) -> list[bytes]:
        pieces = [b""] * self.vocab_size
        # Not by import, which would find a user's own rwkv.py first.
        vocabulary = distribution("rwkv").locate_file("rwkv/rwkv_vocab_v20230424.txt")
        # An id, a Python literal and a length on each line.
        with Path(str(vocabulary)).open(encoding="utf-8") as lines:
            for line in lines:
                token, rest = line.split(" ", 1)
                literal = rest.rsplit(" ", 1)[0]
                piece = ast.literal_eval(literal) if "\\" in literal else literal[1:-1]
                pieces[int(token)] = piece if isinstance(piece, bytes) else piece.encode()
        return pieces


class FileTokenizer(Tokenizer):
    """One that a JSON file defines."""

    source: str

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def copy_name(self) -> str:
        """Of the copy that a run keeps. Runs that share a folder cannot replace each other's."""
        return f"tokenizer-{self.identity[:12]}.json"


class Characters(FileTokenizer):
    """One token for each character of the data, for a model trained from scratch."""

    name = "chars"

    def __init__(self, characters: Sequence[str]) -> None:
        self._characters = list(characters)
        self._ids = {character: token for token, character in enumerate(characters)}
        self.vocab_size = len(characters)
        self.end_token = self._ids.get("\0")
        self.source = json.dumps(dict(enumerate(characters)), ensure_ascii=False)

    def encode_batch(self, texts: list[str]) -> list[Ints]:
        try:
            return [np.fromiter(map(self._ids.__getitem__, text), np.int32) for text in texts]
        except KeyError as error:
            raise UserError(
                f"The character {error.args[0]!r} is not in the model's vocabulary of "
                f"{self.vocab_size} characters. Remove it from the text."
            ) from None

    def _read_pieces(self) -> list[bytes]:
        return [character.encode() for character in self._characters]


class HuggingFace(FileTokenizer):
    """Any `tokenizer.json`."""

    multithreaded = True

    def __init__(self, name: str, path: Path) -> None:
        import tokenizers

        source = path.read_text(encoding="utf-8-sig")
        specification = json.loads(source) | {"truncation": None, "padding": None}
        loaded = tokenizers.Tokenizer.from_str(json.dumps(specification))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        self._library = getattr(loaded, "compile", lambda: loaded)()
        self._vocabulary: dict[str, int] = self._library.get_vocab()
        self._byte_level = '"ByteLevel"' in json.dumps(specification.get("decoder"))
        self._added = {token["content"] for token in specification.get("added_tokens", ())}
        self.name, self.source = name, source
        self.vocab_size = max(self._vocabulary.values()) + 1
        self.end_token = next((self._vocabulary[n] for n in _END_NAMES if n in self._vocabulary), 0)

    def encode_batch(self, texts: list[str]) -> list[Ints]:
        encoded = self._library.encode_batch(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def _read_pieces(self) -> list[bytes]:
        pieces = [b""] * self.vocab_size
        alphabet = _byte_level_alphabet()
        # Decoders drop the first token's space, so a token is decoded after another.
        anchor = self.encode("a")
        skip = len(self._library.decode(anchor, skip_special_tokens=False))
        for spelling, token in self._vocabulary.items():
            if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                pieces[token] = bytes.fromhex(spelling[3:5])
            elif spelling in self._added:
                pieces[token] = spelling.encode()
            elif self._byte_level and set(spelling) <= alphabet.keys():
                pieces[token] = bytes(alphabet[character] for character in spelling)
            else:
                text = self._library.decode([*anchor, token], skip_special_tokens=False)
                pieces[token] = text[skip:].encode()
        return pieces


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


def load_tokenizer(
    name: str | None, vocab_size: int | None, near: Path | None = None, adapter: str = ""
) -> Tokenizer:
    """The tokenizer called `name`, or else the one for a model with `vocab_size` rows.

    `near` is the model's file or folder, where a `vocab.json` or `tokenizer.json` may lie.
    """
    tokenizer = find_tokenizer(name, vocab_size, near, adapter)
    if tokenizer is None:
        raise UserError(
            f"No known tokenizer has a vocabulary of {vocab_size}. Name the model's with "
            "--tokenizer: world, neox, bytes, or its tokenizer.json or vocab.json."
        )
    return tokenizer


def find_tokenizer(
    name: str | None, vocab_size: int | None, near: Path | None = None, adapter: str = ""
) -> Tokenizer | None:
    """Like `load_tokenizer`, but None if nothing says which tokenizer it is."""
    unnamed = name in (None, "chars")
    if unnamed and near and vocab_size and (own := own_tokenizer(near, vocab_size, adapter)):
        return own
    name = name or KNOWN_VOCAB_SIZES.get(vocab_size or WORLD_VOCAB_SIZE)
    if name is None:
        return None
    tokenizer = _by_name(name)
    if vocab_size is not None and tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer {name} has {tokenizer.vocab_size} tokens, beyond the model's "
            f"vocabulary of {vocab_size}. Give --tokenizer the one that the model was trained with."
        )
    return tokenizer


def recorded_tokenizer(model: Path, adapter: str) -> tuple[Path, str] | None:
    """The checkpoint of ours whose record names a tokenizer, and that name."""
    for path in filter(Path.is_file, (user_path(adapter), model)):
        if (record := AdapterRecord.find(path)) and record.tokenizer:
            return path, record.tokenizer
    return None


def _as_recorded(checkpoint: Path, name: str, folder: Path) -> Tokenizer:
    if not name.endswith(".json"):
        return _by_name(name)
    beside = (folder / each for each in (name, "tokenizer.json", VOCABULARY_FILE))
    for file in (checkpoint.with_name(name), *beside):
        with suppress(UserError):
            if (tokenizer := _from_file(file)).copy_name == name:
                return tokenizer
    raise UserError(
        f"{checkpoint} was trained with a tokenizer of its own. Put its run's {name} beside it, "
        "or give that tokenizer with --tokenizer."
    )


def own_tokenizer(model: Path, vocab_size: int, adapter: str) -> Tokenizer | None:
    """The one that a record names, or else one in the model's folder.

    Other models may share the folder, so that one has to fit.
    """
    folder = model if model.is_dir() else model.parent
    if recorded := recorded_tokenizer(model, adapter):
        return _as_recorded(*recorded, folder)
    for file in (folder / VOCABULARY_FILE, folder / "tokenizer.json"):
        try:
            tokenizer = _from_file(file)
        except UserError:
            continue
        spare_rows = vocab_size - tokenizer.vocab_size
        if spare_rows == 0 or (spare_rows > 0 and vocab_size not in KNOWN_VOCAB_SIZES):
            return tokenizer
    return None


def _by_name(name: str) -> Tokenizer:
    match name.lower():
        case "world":
            return _world()
        case "bytes":
            return Bytes()
        case "neox":
            return _neox()
        case "chars":
            raise UserError(
                "--tokenizer chars makes a new vocabulary, which only a model trained from "
                f"scratch can take. Give --tokenizer the {VOCABULARY_FILE} of the model's run."
            )
    path = user_path(name)
    return _from_file(path / "tokenizer.json" if path.is_dir() else path)


@cache
def _world() -> Tokenizer:
    return World()


def _neox() -> Tokenizer:
    from huggingface_hub import hf_hub_download

    try:
        file = Path(hf_hub_download(_NEOX_REPOSITORY, "tokenizer.json"))
    except Exception as error:  # the hub's HTTP client, and so its errors, change between releases
        raise UserError(
            f"The GPT-NeoX tokenizer could not be fetched from {_NEOX_REPOSITORY} on the Hugging "
            "Face Hub. Go online once, or give --tokenizer a copy of its tokenizer.json."
        ) from error
    return HuggingFace("neox", file)


def _from_file(path: Path) -> FileTokenizer:
    fix = "Give --tokenizer world, neox, bytes, chars, a tokenizer.json or a run's vocab.json."
    if not path.is_file():
        raise UserError(f"There is no tokenizer {path}. {fix}")
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content.get("model"), dict):
            return HuggingFace(path.name, path)
        characters = [content[str(token)] for token in range(len(content))]
        if {len(character) for character in characters} != {1}:
            raise ValueError("its entries are not characters")
        return Characters(characters)
    except Exception as error:  # tokenizers before 1.0 raises bare Exceptions
        raise UserError(f"{path} is not a tokenizer ({error}). {fix}") from error

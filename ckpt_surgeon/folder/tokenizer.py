"""What the tokenizer's files say, read without the tokenizers library."""

import re
from functools import cached_property
from typing import Any

import msgspec

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.folder import files
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.jsonfile import Unreadable

MAIN = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCABULARY = "vocab.json"
PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_VOCABULARY_FILE = re.compile(
    r"tokenizer\.json|tekken\.json|vocab\.\w+|merges\.txt|[^/]*\.(model(\.v\d+)?|tiktoken|spm)"
)


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    # Unigram lists its tokens with their scores, in the order of their ids.
    vocab: dict[str, int] | list[tuple[str, float]] = {}


class MainFile(msgspec.Struct):
    """The parts of tokenizer.json that are looked at. The decoder skips the rest, of which the merges are most."""

    truncation: Config | None = None
    padding: Config | None = None
    added_tokens: list[_AddedToken] = []
    model: _Model = msgspec.field(default_factory=_Model)
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def vocabulary_files(checkpoint: Checkpoint) -> set[str]:
    return set(filter(_VOCABULARY_FILE.fullmatch, checkpoint.files.keys()))


def tokenizer_files(checkpoint: Checkpoint) -> set[str]:
    return vocabulary_files(checkpoint) | (checkpoint.files.keys() & {SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS})


def stop_ids(settings: Config) -> list[int]:
    """`eos_token_id`, which may be a number or a list."""
    stated = settings.get("eos_token_id")
    return [item for item in (stated if isinstance(stated, list) else [stated]) if type(item) is int]


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.settings = files.settings(checkpoint, SETTINGS)

    @cached_property
    def main(self) -> MainFile:
        """The content of the tokenizer's main file. It is empty if the file is absent or damaged."""
        try:
            data = files.read(self.checkpoint, MAIN) or b"{}"
            return msgspec.json.decode(jsonfile.as_plain_utf8(data), type=MainFile)
        except (Unreadable, msgspec.DecodeError, RecursionError):
            return MainFile()

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are never split, with their ids. Each of three files may list them."""
        tokens = _with_whole_ids(files.settings(self.checkpoint, ADDED_TOKENS))
        listed = self.settings.get("added_tokens_decoder")
        for number, entry in listed.items() if isinstance(listed, dict) else ():
            if (text := _token_text(entry)) and re.fullmatch("[0-9]{1,9}", number):
                tokens[text] = int(number)
        return tokens | {token.content: token.id for token in self.main.added_tokens}

    @cached_property
    def ids(self) -> dict[str, int]:
        """All tokens whose ids a JSON file gives."""
        vocabulary = self.main.model.vocab or _with_whole_ids(files.settings(self.checkpoint, VOCABULARY))
        if isinstance(vocabulary, list):
            vocabulary = {text: number for number, (text, _) in enumerate(vocabulary)}
        return vocabulary | self.added

    def text_of(self, token_id: int) -> str | None:
        return next((text for text, number in self.ids.items() if number == token_id), None)

    @cached_property
    def named(self) -> dict[str, str]:
        """The special tokens, by keys such as `eos_token`."""
        stated = files.settings(self.checkpoint, SPECIAL_TOKENS) | self.settings
        return {key: text for key, value in stated.items() if key.endswith("_token") and (text := _token_text(value))}

    @cached_property
    def generation_stops(self) -> list[int]:
        """Where transformers' `generate` stops. It reads config.json only if there is no generation config."""
        checkpoint = self.checkpoint
        if files.GENERATION in checkpoint.files:
            return stop_ids(files.settings(checkpoint, files.GENERATION))
        return stop_ids(checkpoint.config) or stop_ids(checkpoint.settings)

    @property
    def engine_stops(self) -> list[int]:
        """The tokens at which vLLM stops, which include the tokenizer's own end token."""
        own = self.ids.get(self.named.get("eos_token", ""))
        return self.generation_stops if own is None else [*self.generation_stops, own]


def with_stop_ids(checkpoint: Checkpoint, token_ids: list[int]) -> Checkpoint:
    """The checkpoint with these stop tokens added to the generation config, which is created if need be."""
    if files.GENERATION in checkpoint.files:
        generation = files.settings(checkpoint, files.GENERATION)
    else:
        stated = checkpoint.settings | checkpoint.config
        generation = {key: stated[key] for key in ("bos_token_id", "pad_token_id") if stated.get(key) is not None}
    before = Tokenizer(checkpoint).generation_stops
    stops = list(dict.fromkeys([*token_ids, *before]))
    note = f"{files.GENERATION}: eos_token_id changes from {before} to {stops}."
    return files.with_settings(checkpoint, files.GENERATION, generation | {"eos_token_id": stops}).with_note(note)


def _token_text(entry: object) -> str | None:
    """A token is stored as its text, or as an object that also says how to match it."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _with_whole_ids(tokens: Config) -> dict[str, int]:
    return {text: number for text, number in tokens.items() if type(number) is int}

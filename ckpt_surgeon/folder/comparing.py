"""The keys of two JSON files side by side, apart from those that transformers respells or drops when it saves."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, expert_count
from ckpt_surgeon.folder import files
from ckpt_surgeon.folder.tokenizer import SETTINGS, Tokenizer

KeyPath = tuple[str, ...]

# Bookkeeping, and what other comparisons cover.
_NEVER_COMPARED = {
    *("transformers_version", "name_or_path", "is_local", "local_files_only", "backend", "auto_map"),
    *("quantization_config", "compression_config", "architectures", "model_type", "torch_dtype", "dtype"),
    *("text_config", "eos_token_id", "tie_word_embeddings", "chat_template", "added_tokens_decoder"),
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
}
# Later versions of transformers state these under other names, so their absence means nothing.
_RESPELT = {*EXPERT_COUNT_KEYS, "hybrid_override_pattern", "mtp_hybrid_override_pattern"}
_BY_LAYER = re.compile(r"layers|first_k|interval|_step$|_freq$")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
# vLLM applies these to each request.
_SERVING_KEYS = (*_SAMPLING_KEYS, "repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens")
ROPE = "rope_parameters"


class Difference(NamedTuple):
    file: str
    path: KeyPath  # where the key stands in the checkpoint's file, or would stand
    original: Any
    own: Any = None
    is_lost: bool = False
    is_added: bool = False

    @property
    def key(self) -> str:
        return ".".join(self.path)


def differences(checkpoint: Checkpoint, original: Checkpoint) -> Iterator[Difference]:
    """The keys that differ, in the files that both have."""
    if checkpoint.config and checkpoint.base.native == original.base.native:
        yield from _of_config(checkpoint, original)
    for name in (files.GENERATION, *files.PROCESSOR_FILES):
        own, theirs = files.settings(checkpoint, name), files.settings(original, name)
        if own.get("do_sample") is False:
            theirs = {key: value for key, value in theirs.items() if key not in _SAMPLING_KEYS}
        if name in checkpoint.files:
            yield from _compare(name, (), own, theirs)
        if name == files.GENERATION:
            added = (key for key in _SERVING_KEYS if own.get(key) is not None and key not in theirs)
            yield from (Difference(name, (key,), None, own[key], is_added=True) for key in added)
    if SETTINGS in checkpoint.files:
        own, theirs = (tokenizer.settings | tokenizer.named for tokenizer in map(Tokenizer, (checkpoint, original)))
        if "vision_config" not in checkpoint.config:
            theirs.pop("processor_class", None)
        # Tokenizers leave out the switches that are off.
        yield from (d for d in _compare(SETTINGS, (), own, theirs) if not (d.is_lost and d.original is False))


def _of_config(checkpoint: Checkpoint, original: Checkpoint) -> Iterator[Difference]:
    name, is_nested = checkpoint.base.config_name, isinstance(checkpoint.config.get("text_config"), dict)
    own, theirs = dict(checkpoint.settings), dict(original.settings)
    if original.family:
        theirs.pop(original.family.mtp_key or "", None)
    if own.get("num_hidden_layers") != theirs.get("num_hidden_layers"):
        theirs = {k: v for k, v in theirs.items() if k in own or not (isinstance(v, list) or _BY_LAYER.search(k))}
    if expert_count(own) != expert_count(theirs):
        theirs = {key: value for key, value in theirs.items() if key in own or key not in ("n_group", "topk_group")}
    theirs = _with_rope_spelt_as(own, theirs)
    found = list(_compare(name, ("text_config",) if is_nested else (), own, theirs))
    if is_nested and "text_config" in original.config:
        found += _compare(name, (), checkpoint.config, original.config)
    for difference in found:
        last_key = difference.path[-1]
        has_moved = len(difference.path) <= 2 and (last_key in own or last_key in checkpoint.config)
        is_setting = difference.path[0] == "text_config" or len(difference.path) == 1
        if not (difference.is_lost and (last_key in _RESPELT or (has_moved and is_setting))):
            yield difference
    if checkpoint.is_tied != original.is_tied:
        yield Difference(name, ("tie_word_embeddings",), original.is_tied, checkpoint.is_tied)


def _with_rope_spelt_as(own: Config, theirs: Config) -> Config:
    """The settings with RoPE's keys spelt as in the other's.

    transformers 5 gathers rope_theta and rope_scaling in rope_parameters.
    """
    own_rope, their_rope = rope_of(own), rope_of(theirs)
    if "rope_type" in own_rope and own_rope["rope_type"] != their_rope.get("rope_type", "default"):
        # Another kind of RoPE has other keys, and lacks none.
        their_rope = {key: value for key, value in their_rope.items() if key in own_rope}
    if not own_rope:
        return theirs
    rest = {key: value for key, value in theirs.items() if key not in (ROPE, "rope_scaling", "rope_theta")}
    if isinstance(own.get(ROPE), dict):
        if "partial_rotary_factor" in own[ROPE] and "partial_rotary_factor" not in own:
            rest.pop("partial_rotary_factor", None)
        if "rope_theta" in own and "rope_theta" not in own[ROPE] and "rope_theta" in their_rope:
            rest["rope_theta"] = their_rope.pop("rope_theta")
        return rest | {ROPE: their_rope}
    rest |= {key: their_rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in their_rope}
    own_scaling = own.get("rope_scaling")
    if isinstance(own_scaling, dict) and "type" in own_scaling and "rope_type" in their_rope:
        their_rope["type"] = their_rope.pop("rope_type")
    return rest if their_rope in ({}, {"rope_type": "default"}) else rest | {"rope_scaling": their_rope}


def rope_of(settings: Config) -> Config:
    """The rope parameters in one spelling, whichever version of transformers wrote them."""
    stated = settings.get(ROPE) or settings.get("rope_scaling")
    rope = dict(stated) if isinstance(stated, dict) else {}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return {"rope_theta": settings["rope_theta"]} | rope if "rope_theta" in settings else rope


def _compare(file: str, parents: KeyPath, own: Config, theirs: Config) -> Iterator[Difference]:
    for key, value in theirs.items():
        path = (*parents, key)
        if key in _NEVER_COMPARED or key.startswith("_"):
            continue
        if key not in own:
            if value not in (None, {}):
                yield Difference(file, path, value, is_lost=True)
        elif isinstance(value, dict) and isinstance(own[key], dict):
            yield from _compare(file, path, own[key], value)
        elif own[key] != value:
            yield Difference(file, path, value, own[key])


def with_key(content: Config, path: KeyPath, value: object) -> Config:
    first, rest = path[0], path[1:]
    if not rest:
        return content | {first: value}
    inner = content.get(first)
    return content | {first: with_key(inner if isinstance(inner, dict) else {}, rest, value)}

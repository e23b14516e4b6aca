"""Settings that are valid JSON, but that loaders ignore or obey with harm."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config, count, is_native, text_settings, with_dtype, with_setting, with_settings
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.families.drafters import DFlash, draft_settings
from ckpt_surgeon.folder import files
from ckpt_surgeon.folder.comparing import ROPE, rope_of
from ckpt_surgeon.folder.tokenizer import SETTINGS, Tokenizer

_SCALING = "rope_scaling"
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")
# What people add at the top level of a multimodal config, following a recipe for a text model.
_TEXT_ONLY_KEYS = (_SCALING, ROPE, *_ROPE_NUMBERS, "max_position_embeddings", "sliding_window", "num_experts_per_tok")
_NEED_A_FACTOR = ("linear", "dynamic", "yarn", "llama3")
_QUOTED = re.compile(r"true|false|-?[0-9]{1,12}(\.[0-9]{1,20})?(e-?[0-9]{1,2})?", re.IGNORECASE)
_NUMERIC_KEY = re.compile(r"rope_theta|max_position_embeddings|sliding_window|\w+_eps|tie_word_embeddings|use_\w+")
# vLLM takes these from generation_config.json as each request's defaults, and refuses values outside the ranges.
_SAMPLING_RANGES = {
    "temperature": (0, float("inf")),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "top_k": (-1, float("inf")),
    "repetition_penalty": (1e-9, float("inf")),
}
# Base models are released with a cap of 2,048.
_SHORT_ANSWER = 1024
_MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")


class Misreading(NamedTuple):
    text: str
    corrected: Config | None = None  # None where only the user knows what was meant


def misreadings(checkpoint: Checkpoint) -> Iterator[Misreading]:
    """What transformers and vLLM read otherwise than the config's author meant."""
    config, settings = checkpoint.config, checkpoint.settings
    for key, value in settings.items():
        if isinstance(value, str) and _NUMERIC_KEY.fullmatch(key) and _QUOTED.fullmatch(value):
            meant = value.lower() == "true" if value.isalpha() else int(value) if value.isdigit() else float(value)
            yield Misreading(f'{key} is the text "{value}", not a value', with_setting(config, key, meant))
    if isinstance(config.get("text_config"), dict):
        yield from _at_the_top_level(config)
    yield from _in_rope(config)
    stated = config.get("dtype") or config.get("torch_dtype")
    if stated == "float16" and checkpoint.dtype == "BF16" and not checkpoint.is_quantized and not is_native(config):
        text = "dtype is float16, so loaders cast the BF16 weights to it, and large activations overflow"
        yield Misreading(text, with_dtype(config, checkpoint.dtype))
    rows = max(checkpoint.embedding.shape[:1], default=0) if checkpoint.embedding else 0
    if count(settings, "pad_token_id") >= max(rows, count(settings, "vocab_size")) >= rows > 0:
        yield Misreading("pad_token_id has no row in the embedding, which fails an assertion in transformers")


def _at_the_top_level(config: Config) -> Iterator[Misreading]:
    """Settings of the language model at the top level. A mere copy of text_config's value does no harm."""
    inner = text_settings(config)
    in_force = inner | rope_of(inner)
    for key in _TEXT_ONLY_KEYS:
        if not (value := config.get(key)):
            continue
        wanted = rope_of({key: value}) if isinstance(value, dict) else {key: value}
        # transformers saves M-RoPE's type as "default". Parameters by kind may be for other parts of the model.
        if all(
            setting in (in_force.get(name), "mrope") or isinstance(setting, dict) for name, setting in wanted.items()
        ):
            continue
        is_rope = isinstance(value, dict) or (key in _ROPE_NUMBERS and ROPE in inner)
        moved = _with_rope(inner, wanted) if is_rope else inner | wanted
        rest = {name: setting for name, setting in config.items() if name != key}
        text = f"{key} stands at the top level, while the language model reads only text_config"
        # Where text_config has another value, either may be the one that was edited.
        is_new = isinstance(value, dict) or key not in in_force
        yield Misreading(text, rest | {"text_config": moved} if is_new else None)


def _with_rope(settings: Config, changes: Config) -> Config:
    key = ROPE if ROPE in settings else _SCALING
    return settings | {key: rope_of({key: settings.get(key)}) | changes}


def _in_rope(config: Config) -> Iterator[Misreading]:
    settings = text_settings(config)
    scaling, parameters = settings.get(_SCALING), settings.get(ROPE)
    if scaling and isinstance(scaling, dict) and isinstance(parameters, dict):
        scaling, parameters = rope_of({ROPE: scaling}), rope_of({ROPE: parameters})
        kept = settings | {"rope_type": "default"} | scaling
        if hidden := [key for key, value in parameters.items() if key not in scaling and kept.get(key) != value]:
            is_flat = not any(isinstance(value, dict) for value in parameters.values())
            joined = with_settings(config, {ROPE: parameters | scaling, _SCALING: None})
            text = f"{_SCALING} hides {ROPE}, so loaders lose its {', '.join(hidden):.200}"
            yield Misreading(text, joined if is_flat else None)
            return
    stated = settings.get(_SCALING) or settings.get(ROPE)
    if not isinstance(stated, dict):
        return
    for key in _ROPE_NUMBERS:
        if settings.get(key) and stated.get(key, settings[key]) != settings[key]:
            both = f"{settings[key]!s:.30}, but loaders take the {stated[key]!s:.30}"
            yield Misreading(f"{key} is {both} among the rope parameters")
    kind = stated.get("rope_type") or stated.get("type") or "default"
    if stated.get("type") in _NEED_A_FACTOR and kind != stated["type"]:
        yield Misreading(f"the rope parameters have the type {stated['type']}, but loaders take rope_type")
    elif kind == "default" and stated.get("factor") not in (None, 1):
        yield Misreading("the rope parameters have a factor, which is ignored without a rope_type such as yarn")
    elif kind in _NEED_A_FACTOR and "factor" not in stated and "alpha" not in stated:
        yield Misreading(f"the rope parameters lack the factor that {kind} needs")


def misread_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    subject = (checkpoint.base.config_name,)
    for text, corrected in misreadings(checkpoint):
        yield Finding("warning", "setting-misread", text, subject, "" if corrected else "Correct the file.")
    if isinstance(checkpoint.family, DFlash):
        mask, size = _mask_token(checkpoint), count(checkpoint.settings, "vocab_size")
        if mask is None or (size and not 0 <= mask < size):
            stated = "absent" if mask is None else f"{mask}, and the vocabulary has {size} tokens"
            yield Finding("error", "drafter-mask", f"mask_token_id is {stated}", subject)


def generation_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    generation, subject = files.settings(checkpoint, files.GENERATION), (files.GENERATION,)
    if cap := count(generation, "max_new_tokens"):
        severity: Severity = "warning" if cap < _SHORT_ANSWER else "note"
        text = f"max_new_tokens is {cap}, and vLLM cuts answers at that length"
        yield Finding(severity, "generation-setting", text, subject)
    for key, (lowest, highest) in _SAMPLING_RANGES.items():
        value = generation.get(key)
        if value is not None and not (isinstance(value, int | float) and lowest <= value <= highest):
            text = f"{key} is {json.dumps(value):.30}, so vLLM refuses each request that does not set its own"
            yield Finding("warning", "generation-setting", text, subject)
    if generation.get("do_sample") is False and generation.get("temperature") != 0:
        text = "do_sample is false, which vLLM ignores: it samples unless temperature is 0"
        yield Finding("note", "generation-setting", text, subject)
    if files.settings(checkpoint, SETTINGS).get("add_eos_token") is True:
        text = "add_eos_token is true, so a plain prompt may end with the stop token"
        yield Finding("warning", "generation-setting", text, (SETTINGS,))


def _mask_token(drafter: Checkpoint) -> int | None:
    settings = draft_settings(drafter.config)
    return next((settings[key] for key in _MASK_KEYS if type(settings.get(key)) is int), None)


def drafter_misfits(drafter: Checkpoint, model: Checkpoint) -> Iterator[str]:
    """Sentences on the settings in which a drafter differs from the model that it drafts for."""
    own, theirs = rope_of(drafter.settings), rope_of(model.settings)
    for key, default in (("rope_theta", 10_000), ("factor", 1)):  # transformers' defaults
        if (wanted := theirs.get(key, default)) and (found := own.get(key, default)) != wanted:
            yield (
                f"The drafter's rope parameters have {key} {found!s:.30}, and the model's "
                f"{wanted!s:.30}. Unless it was trained so, few of its drafts are accepted, above all on long prompts."
            )
    reach, context = (count(side.settings, "max_position_embeddings") for side in (drafter, model))
    if 0 < reach < context:
        yield f"The drafter's max_position_embeddings is {reach:,}, and the model's {context:,}: it drafts no further."
    mask, tokenizer = _mask_token(drafter), Tokenizer(model)
    token = None if mask is None else tokenizer.text_of(mask)
    if token and (token not in tokenizer.added or mask in tokenizer.engine_stops):
        yield f"The drafter's mask_token_id {mask} is the model's token {token!r:.40}, which occurs in its text."

"""Reading and editing a model's config, whose settings for the language model may be nested under `text_config`."""

import re
from typing import Any

from ckpt_surgeon.core.dtypes import TORCH_NAMES

Config = dict[str, Any]

# Other names for the same settings: those of Mistral's params.json, and those of GPT-2, Falcon, MPT and their like.
_NATIVE_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "hidden_dim",
    "tie_word_embeddings": "tied_embeddings",
    "moe_intermediate_size": "expert_hidden_dim",
    "n_shared_experts": "num_shared_experts",
}
_OLDER_KEYS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "vocab_size": ("padded_vocab_size",),
    "num_attention_heads": ("n_head", "n_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
}
_OLDER_NAMES = {name for names in _OLDER_KEYS.values() for name in names}
# The speculators library keeps a drafter's dimensions under this key, and its other settings at the top level.
SPECULATORS_KEY = "transformer_layer_config"
# In `architectures`: a class that predicts tokens.
GENERATING_CLASS = re.compile("CausalLM|ConditionalGeneration|LMHeadModel")
EXPERT_COUNT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
ACTIVE_EXPERT_KEYS = (
    *("num_experts_per_tok", "top_k_experts", "experts_per_token", "num_experts_per_token"),
    *("moe_top_k", "moe_topk", "moe_k"),
)


def is_native(config: Config) -> bool:
    """Whether this is the params.json of Mistral's native layout."""
    return "model_type" not in config and "n_layers" in config and "dim" in config


def text_settings(config: Config) -> Config:
    """The language model's settings, under transformers' names."""
    if is_native(config):
        flat = config | (config["moe"] if isinstance(config.get("moe"), dict) else {})
        return flat | {key: flat[native] for key, native in _NATIVE_KEYS.items() if native in flat}
    if isinstance(config.get(SPECULATORS_KEY), dict):
        return {**config, **config[SPECULATORS_KEY]}
    nested = config.get("text_config")
    settings = nested if isinstance(nested, dict) else config
    if settings.keys().isdisjoint(_OLDER_NAMES):
        return settings
    return settings | {key: settings[stored] for key in _OLDER_KEYS if (stored := _stored_key(settings, key)) != key}


def _stored_key(settings: Config, key: str) -> str:
    if key in settings:
        return key
    return next((older for older in _OLDER_KEYS.get(key, ()) if older in settings), key)


def with_setting(config: Config, key: str, value: object) -> Config:
    """Set one of the language model's settings, or remove it with None."""

    def changed(settings: Config, key: str) -> Config:
        key = _stored_key(settings, key)
        if value is None:
            return {name: setting for name, setting in settings.items() if name != key}
        return settings | {key: value}

    if is_native(config):
        key = _NATIVE_KEYS.get(key, key)
        in_moe = isinstance(config.get("moe"), dict) and key in config["moe"]
        return config | {"moe": changed(config["moe"], key)} if in_moe else changed(config, key)
    for nest in (SPECULATORS_KEY, "text_config"):
        if isinstance(config.get(nest), dict):
            top = changed(config, key) if key in config else config
            return top | {nest: changed(config[nest], key)}
    return changed(config, key)


def with_settings(config: Config, changes: Config) -> Config:
    for key, value in changes.items():
        config = with_setting(config, key, value)
    return config


def count(settings: Config, *keys: str) -> int:
    """The first of these keys that holds a positive integer, or 0."""
    return next((settings[key] for key in keys if type(settings.get(key)) is int and settings[key] > 0), 0)


def class_of(config: Config) -> str:
    """The first class that `architectures` names, or ""."""
    classes = config.get("architectures")
    return classes[0] if isinstance(classes, list) and classes and isinstance(classes[0], str) else ""


def expert_count(settings: Config) -> int:
    """The routed experts of a layer. 0 for a dense model."""
    return count(settings, *EXPERT_COUNT_KEYS)


def is_tied(config: Config) -> bool:
    return bool(config.get("tie_word_embeddings", text_settings(config).get("tie_word_embeddings", False)))


def untied(config: Config) -> Config:
    if not is_native(config):
        config = config | {"tie_word_embeddings": False}
    if text_settings(config).get("tie_word_embeddings"):
        config = with_setting(config, "tie_word_embeddings", False)
    return config


def quantization_of(config: Config) -> Any:
    """The embedded quantization config. Engines look for it at the top level first."""
    native = config.get("quantization") if is_native(config) else None
    return config.get("quantization_config") or text_settings(config).get("quantization_config") or native


def with_quantization(config: Config, quantization: Config | None) -> Config:
    """Replace every embedded copy of the quantization config, or remove them with None."""
    if is_native(config) and "quantization" in config:
        return with_setting(config, "quantization", quantization)
    if "quantization_config" in text_settings(config) or quantization is None:
        return with_setting(config, "quantization_config", quantization)
    return config | {"quantization_config": quantization}


def with_dtype(config: Config, dtype: str) -> Config:
    """Correct every stated dtype. Without one at the top level, transformers loads in FP32 and crashes on CUDA."""
    if is_native(config):
        return config
    stated = {"dtype": TORCH_NAMES[dtype], "torch_dtype": TORCH_NAMES[dtype]}

    def corrected(level: Config) -> Config:
        nested = {
            key: corrected(level[key]) for key in ("text_config", "vision_config") if isinstance(level.get(key), dict)
        }
        return level | {key: name for key, name in stated.items() if level.get(key)} | nested

    return corrected(config) | {"dtype": TORCH_NAMES[dtype]}

"""EAGLE3 and DFlash: small models that draft tokens from the hidden states of the model that they draft for.

Each comes with its authors' flat config or with that of the speculators library, which nests the dimensions.

A drafter is "known" if one of the families here describes its layers. Other kinds are only recognised.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, class_of, count, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.family import Dimensions, Family, NameRule, Parts
from ckpt_surgeon.families.layers import attention, mlp, norms

# Row i of a reduced head is the token i + d2t[i]. t2d has a flag for each token, and engines skip it.
D2T, T2D = "d2t", "t2d"
VOCABULARY_KEY = "draft_vocab_size"
# The linear layer through which a drafter reads that model's states.
PROJECTION_NAMES = ("fc", "model.fc")
_EAGLE3_CLASSES = (
    *("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM", "Eagle3MiniMaxM2ForCausalLM"),
    *("Eagle3Qwen2_5vlForCausalLM", "Eagle3Qwen3vlForCausalLM"),
)


def draft_settings(config: Config) -> Config:
    """A drafter's settings in one flat dictionary."""
    settings = text_settings(config)
    for key in ("eagle_config", "dflash_config"):
        if isinstance(settings.get(key), dict):
            settings = settings | settings[key]
    return settings


def lm_head_rows(settings: Config) -> int:
    return count(settings, VOCABULARY_KEY, "vocab_size")


def is_reduced(settings: Config) -> bool:
    return lm_head_rows(settings) != count(settings, "vocab_size")


def states_read(config: Config) -> Any:
    """The model's hidden states that it reads, with 0 for the embedding's output. A malformed list stays as it is."""
    settings = draft_settings(config)
    if states := settings.get("eagle_aux_hidden_state_layer_ids") or settings.get("aux_hidden_state_layer_ids"):
        return states
    layers = settings.get("target_layer_ids")
    if isinstance(layers, list):
        return [layer + 1 if type(layer) is int else layer for layer in layers]
    return layers or settings.get("layer_ids") or []


def proposed_tokens(config: Config) -> int:
    """The drafts in a step that a speculators config recommends, or 0."""
    try:
        return count(config["speculators_config"]["proposal_methods"][0], "speculative_tokens")
    except (KeyError, IndexError, TypeError, AttributeError):
        return 0


class Drafter(Family):
    method: ClassVar[str]  # in vLLM's speculative config
    takes_reduced_head: ClassVar[bool] = True
    names = (NameRule(f"{D2T}|{T2D}", roles.BUFFER), NameRule(r"fc_norm\.[0-9]+", roles.NORM))
    looked_up = ("embed_tokens", T2D)
    never_ties = True

    def usual_states(self, sizes: Dimensions) -> int:
        """How many hidden states it reads where the config does not list them."""
        raise NotImplementedError

    def outside_layers(self, sizes: Dimensions) -> Parts:
        hidden, rows = sizes["hidden_size"], sizes.get(VOCABULARY_KEY) or sizes["vocab_size"]
        parts: Parts = {"lm_head": (rows, hidden), D2T: (rows,), T2D: (sizes["vocab_size"],)}
        if draft_settings(sizes.settings).get("use_aux_hidden_state") is False:
            return parts
        listed = states_read(sizes.settings)
        states = sizes.get("num_aux_hidden_states") or (len(listed) if isinstance(listed, list) else 0)
        width = sizes.get("target_hidden_size") or hidden
        return parts | {"fc": (hidden, (states or self.usual_states(sizes)) * width)}

    def may_lack(self, settings: Config) -> tuple[str, ...]:
        """What it may borrow from the model: the embedding, and the LM head unless its vocabulary is reduced."""
        return ("embed_tokens", T2D) if is_reduced(settings) else ("embed_tokens", T2D, D2T, "lm_head")

    def trunk_prefixes(self, config: Config) -> tuple[str, ...]:
        return ("",)


class Eagle3(Drafter):
    name = "EAGLE3 drafter"
    method = "eagle3"

    def usual_states(self, sizes: Dimensions) -> int:
        return 3

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        settings = sizes.settings
        if "speculators_model_type" in settings:
            is_qwen = settings.get("model_type") == "qwen3"
        else:
            is_qwen = class_of(settings) == "Eagle3Qwen3ForCausalLM"
        parts = norms(sizes) | attention(sizes, normed=is_qwen) | mlp(sizes, "mlp", sizes["intermediate_size"])
        if index > 0:
            return parts
        # The first layer attends over the token's embedding and the model's state, side by side.
        for path, shape in parts.items():
            if shape and path.endswith(("q_proj", "k_proj", "v_proj")):
                parts[path] = (shape[0], 2 * shape[1])
        return parts | norms(sizes, "hidden_norm")


class DFlash(Drafter):
    name = "DFlash drafter"
    method = "dflash"

    def usual_states(self, sizes: Dimensions) -> int:
        return sizes.layers

    def outside_layers(self, sizes: Dimensions) -> Parts:
        return super().outside_layers(sizes) | norms(sizes, "hidden_norm")

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        return norms(sizes) | attention(sizes, normed=True) | mlp(sizes, "mlp", sizes["intermediate_size"])


class DFlash2(DFlash):
    name = "DFlash2 drafter"
    takes_reduced_head = False  # vLLM takes its head's rows for token ids, without d2t.


EAGLE3, DFLASH, DFLASH2 = Eagle3(), DFlash(), DFlash2()


def drafter_of(config: Config) -> Drafter | None:
    """The drafter's family. None for a model, and for a drafter with other layers, such as a DSpark."""
    if kind := config.get("speculators_model_type"):
        return {"eagle3": EAGLE3, "dflash": DFLASH, "dflash2": DFLASH2}.get(str(kind))
    stated = class_of(config)
    # The first EAGLE3 releases name the class of the model that they draft for.
    if stated in _EAGLE3_CLASSES or (stated == "LlamaForCausalLM" and VOCABULARY_KEY in config):
        return EAGLE3
    if "dflash_config" in config or "block_size" in config:
        return {"DFlashDraftModel": DFLASH, "DFlash2DraftModel": DFLASH2}.get(stated)
    return None


def has_draft_projection(modules: Iterable[Module]) -> bool:
    """Whether these are a drafter's modules. This serves a dialect, which does not see the model's config."""
    return any(module.role == roles.DRAFT_PROJECTION for module in modules)


def method_of(config: Config) -> str | None:
    """vLLM's method for an EAGLE3 or DFlash drafter, also for the variants whose layers are not known here."""
    if family := drafter_of(config):
        return family.method
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "dspark" not in names and (config.get("dflash_config") is not None or "dflash" in names):
        return DFLASH.method
    return EAGLE3.method if "eagle3" in names else None

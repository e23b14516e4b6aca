"""Which layers of an architecture an engine loads quantized. scripts/derive_allow_list.py finds that by trial."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import CHANNEL

FILE = Path(__file__).with_suffix(".json")
HEAD, EMBEDDING = roles.LM_HEAD, roles.EMBEDDING
# The forms that were tried. INT4 stands for all packed formats, and FP8 for the other two.
PACKED, BLOCKS, ROWS = FORMS = ("packed", "blocks", "rows")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+(?=\.)")


class Layers(NamedTuple):
    """What is known of one architecture in one engine. Layers are given as by `path_of`."""

    seen: Sequence[str] = ()  # those that were tried. They load, unless the other fields say otherwise.
    fails: Mapping[str, Sequence[str]] = {}  # the forms that the engine refuses, skips or misplaces
    no_config: Sequence[str] = ()  # an LM head or embedding that is built without any quantization config
    no_name: Sequence[str] = ()  # built without a name that a config's patterns could match
    read_directly: Sequence[str] = ()  # the model's code takes their `weight` for the values
    fused: Sequence[Sequence[str]] = ()
    names: Mapping[str, str] = {}  # the engine's, such as `layers.*.attn.qkv_proj`, where a config needs them
    towers: Sequence[str] = ()  # the engine's names for those that it renames

    def fail_on(self, module: Module) -> bool:
        scheme, failed = module.scheme, self.fails.get(path_of(module), ())
        if scheme.codec.is_packed:
            return PACKED in failed
        return (ROWS in failed and scheme.block == CHANNEL) or (BLOCKS in failed and scheme.in_blocks)


@cache
def entries(engine: str) -> dict[str, dict[str, Any]]:
    """The list for an engine, by `key_of` in lower case. Releases and transformers spell some classes differently."""
    return {key.lower(): entry for key, entry in json.loads(FILE.read_bytes()).get(engine, {}).items()}


def key_of(config: Config) -> str:
    """The class, by which engines go. A wrapper such as LLaVA's can hold any language model, so that is added."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    inner = str(text_settings(config).get("model_type", "")).removesuffix("_text")
    return name if str(config.get("model_type")).startswith(inner) else f"{name} {inner}"


def layers_of(config: Config, engine: str = "vllm") -> Layers:
    return Layers(**entries(engine).get(key_of(config).lower(), {}))


def path_of(module: Module) -> str:
    """A module's stored name below its layer, with * for an expert's number. The list holds nothing of an MTP head."""
    if module.place.mtp:
        return module.name
    if module.place.layer is None:
        return module.role if module.role in (HEAD, EMBEDDING) else module.name
    return _EXPERT_NUMBER.sub("*", module.name.removeprefix(f"{module.place.layer_name}."))


def under_vllm_names(modules: Iterable[Module], config: Config) -> Iterator[Module]:
    """The modules for which vLLM asks a config by another name, each under that name."""
    layers = layers_of(config)
    for module in modules:
        if module.role == roles.VISION:
            for tower in layers.towers:
                yield module._replace(place=module.place._replace(path=f"{tower}.{module.place.leaf}"))
        elif layers.names and (name := layers.names.get(path_of(module))):
            list_name, _, path = name.rpartition(".*.")
            place = module.place._replace(path=path, list_name=list_name or "layers")
            yield module._replace(name=f"{place.layer_name}.{path}" if list_name else place.prefix + path, place=place)

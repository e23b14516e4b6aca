"""transformers' model of a checkpoint, built without weights, and its parameters grouped by layer."""

import re
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from ckpt_surgeon.core import roles
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.placement import Placement
from ckpt_surgeon.runtime.weights import Weights
from ckpt_surgeon.units import counted


class Network:
    """Only the language model counts: a vision tower is neither needed nor read."""

    def __init__(self, source: ModelSource, arithmetic: Arithmetic) -> None:
        self.source, self.arithmetic = source, arithmetic
        with explained(source.name, "build it"):
            self.model = _empty_model(source, arithmetic)
            placement = self._place()
        self.weights = Weights(self.model, placement, [each.source for each in source.checkpoint.sources], arithmetic)

        paths = {module: path for path, module in self.model.named_modules()}
        names = list(placement.parameters)
        self.head_layer = self.model.get_output_embeddings()
        if self.head_layer is None:
            raise SurgeonError(f"{source.name} has no LM head, so it predicts no tokens.")
        self.layers = find_layers(self.model)
        self.head_names = _below(names, paths[self.head_layer])
        self.layer_names = [_below(names, paths[layer]) for layer in self.layers]
        if source.text_config is not source.config:
            names = _below(names, paths[self.model.get_decoder()])
        taken = set(self.head_names).union(*self.layer_names)
        self.outer_names = [name for name in names if name not in taken]  # the embedding, the last norm and the like

        needed = taken.union(self.outer_names)
        faults = {
            "missing": [name for name in needed if name not in placement],
            "unexpected": self._without_ignored(placement.unexpected),
            "misshapen": placement.misshapen & needed,
        }
        refuse_faults(source.name, faults)
        # A model takes its device from its first parameter, which may be one of a tower that is never filled.
        for name in dict(self.model.named_parameters()).keys() - needed:
            self.weights.put(name, torch.empty(0, dtype=arithmetic.dtype, device=arithmetic.device))

    def hold_embeddings(self, ids: torch.Tensor) -> None:
        """Read all rows at once, since each batch looks its rows up again for every layer."""
        for name, table in self.weights.tables.items():
            if self.weights.placement.parameters[name].shape[0] > ids.max():
                table.hold(ids)

    def _place(self) -> Placement:
        modules = {
            name: module
            for name, module in self.source.checkpoint.modules.items()
            if not module.place.mtp and module.role not in (roles.VISION, roles.BUFFER)
        }
        placement = Placement(self.model, modules, get_model_conversion_mapping(self.model))
        for one, other in self.model.all_tied_weights_keys.items():
            placement.tie(one, other)
        return placement

    def _without_ignored(self, keys: Iterable[str]) -> list[str]:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        keys = [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]
        return [key for key in keys if not is_mtp(self.source, key)]


def is_mtp(source: ModelSource, tensor_name: str) -> bool:
    """Also in a family that is not known here, an MTP head may be stored as layers after the last."""
    config = source.text_config
    has_trailing_layers = getattr(config, "num_nextn_predict_layers", None)
    return locate(tensor_name, config.num_hidden_layers if has_trailing_layers else None).mtp


def describe_faults(faults: Mapping[str, Collection[str]]) -> str:
    return " and ".join(
        f"{counted(len(names), f'{kind} tensor')} ({min(names)})" for kind, names in faults.items() if names
    )


def refuse_faults(name: str, faults: Mapping[str, Collection[str]]) -> None:
    if found := describe_faults(faults):
        raise SurgeonError(f"{name} has {found}, so running it would mean nothing. Run 'ckpt-surgeon check' on it.")


def find_layers(model: Any) -> list[torch.nn.Module]:
    """The list of modules that holds most of the language model's parameters."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def _below(names: Iterable[str], path: str) -> list[str]:
    return [name for name in names if not path or name.startswith(f"{path}.")]


def _empty_model(source: ModelSource, arithmetic: Arithmetic) -> Any:
    """Parameters are on the meta device. Buffers that no checkpoint holds, such as rotary frequencies, are real."""
    with torch.device("meta"):
        # Both implementations are reset, because a config may name a kernel to download.
        model = source.model_class.from_config(
            deepcopy(source.config),
            dtype=arithmetic.dtype,
            attn_implementation=None,
            experts_implementation=None,
            trust_remote_code=False,
        )
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # GPT-2's linear layer, which holds its weight transposed
            model.set_submodule(path, torch.nn.Linear(layer.nx, layer.nf, device="meta", dtype=arithmetic.dtype))
    kept_in_float32 = model._get_dtype_plan(arithmetic.dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = True
        if any(re.search(pattern, name) for pattern in kept_in_float32):
            tensor.data = tensor.data.float()
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.empty_like(buffer, device=arithmetic.device))
    model.initialize_weights()
    return model.eval()

"""All that this package uses of transformers and torch beyond their public interfaces.

tests/test_structure.py fails if one of these names moves, or if another file uses such a name.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping as loading_rules
from transformers.pytorch_utils import Conv1D

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.stacks import DOWN, GATE_UP

__all__ = ["loading", "loading_rules", "pytree"]


def has_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in a form that keeps only its arguments for a backward pass, and runs again in it."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return checkpoint(partial(function, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)

    return call


def is_grouped_product(function: Callable[..., Any]) -> bool:
    """Whether it is the torch function that multiplies each range of input rows with its own expert."""
    return "grouped_mm" in getattr(function, "__name__", "")


def parsed_config(settings: Config) -> Any:
    config_class: Any = transformers.CONFIG_MAPPING[settings["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(deepcopy(settings)))


def empty_network(model_class: Any, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The model with its parameters on the meta device. Buffers that no checkpoint holds, as for RoPE, are real."""
    with torch.device("meta"):
        # Both implementations are reset, because a config may name a kernel to download.
        network = model_class.from_config(
            config, dtype=dtype, attn_implementation=None, experts_implementation=None, trust_remote_code=False
        )
    for path, layer in list(network.named_modules()):
        if isinstance(layer, Conv1D):  # GPT-2's linear layer, which holds its weight transposed
            network.set_submodule(path, torch.nn.Linear(layer.nx, layer.nf, device="meta", dtype=dtype))
    kept_in_float32 = network._get_dtype_plan(dtype)
    for name, tensor in network.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = True
        if any(re.search(pattern, name) for pattern in kept_in_float32):
            tensor.data = tensor.data.float()
    for name, buffer in list(network.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(network.get_submodule(path), leaf, torch.empty_like(buffer, device=device))
    network.initialize_weights()
    return network.eval()


def set_tensor(owner: Any, leaf: str, tensor: torch.Tensor) -> None:
    """Replace a parameter or a buffer. One that was computed with gradients keeps them, which `setattr` refuses."""
    if leaf in owner._buffers:
        owner._buffers[leaf] = tensor
    else:
        is_plain = tensor.grad_fn is None and not isinstance(tensor, torch.nn.Parameter)
        owner._parameters[leaf] = torch.nn.Parameter(tensor, requires_grad=False) if is_plain else tensor


def is_ignored_on_loading(network: Any, tensor_name: str) -> bool:
    return any(re.search(pattern, tensor_name) for pattern in network._keys_to_ignore_on_load_unexpected or ())


def tied_parameters(network: Any) -> dict[str, str]:
    return dict(network.all_tied_weights_keys)


def require_quantizer(declared: Any, device: torch.device) -> None:
    """Raise what transformers would if it lacked the library for this quantization config."""
    quantizers = import_module("transformers.quantizers").AutoHfQuantizer
    if quantizers.supports_quant_method(declared):
        quantizers.from_config(declared, pre_quantized=True).validate_environment(device_map={"": str(device)})


def use_attention(layer: Any, name: str) -> None:
    """Make a decoder layer call the attention function that is registered under this name."""
    layer.self_attn.config._attn_implementation = name


# transformers holds a layer's experts in one module, as two stacks. Nearly all architectures share its code, whose
# attributes state the layout. Llama 4 has its own, which gives every token to every expert: scaled, or as zeros.


def has_shared_code(owner: Any) -> bool:
    return hasattr(owner, "has_gate")


def is_experts(owner: Any) -> bool:
    return has_shared_code(owner) or type(owner).__name__ == "Llama4TextExperts"


def is_transposed(owner: Any) -> bool:
    """Whether the module holds each matrix as [inputs, outputs]."""
    return bool(owner.is_transposed) if has_shared_code(owner) else is_experts(owner)


def is_interleaved(owner: Any) -> bool:
    """Whether the rows of gate and up alternate."""
    return has_shared_code(owner) and not owner.is_concatenated


def down_inputs(owner: Any, expert: int, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """What an expert's down projection gets from these inputs, if `weight` is its gate and up."""
    bias = getattr(owner, f"{GATE_UP}_bias")[expert] if has_shared_code(owner) and owner.has_bias else None
    projected = torch.nn.functional.linear(inputs, weight, bias)
    if has_shared_code(owner):
        result: torch.Tensor = owner._apply_gate(projected) if owner.has_gate else owner.act_fn(projected)
    else:
        gate, up = projected.chunk(2, dim=-1)
        result = up * owner.act_fn(gate)
    return result


def can_change_down_inputs(owner: Any) -> bool:
    return has_shared_code(owner) and owner.config._experts_implementation != "eager"


def change_down_inputs(owner: Any, change: Callable[[torch.Tensor], torch.Tensor], undo: ExitStack) -> None:
    """Apply a function to the inputs of the down projections, which exist only inside the experts' own code."""
    if not owner.has_gate:
        undo.enter_context(owner.act_fn.register_forward_hook(lambda _, inputs, output: change(output)))
        return
    apply_gate = owner._apply_gate
    owner._apply_gate = lambda projected: change(apply_gate(projected))
    undo.callback(delattr, owner, "_apply_gate")


def llama4_routing(owner: Any, inputs: torch.Tensor, used: torch.Tensor) -> list[torch.Tensor]:
    """The inputs of Llama 4's experts that are not zero, the expert of each, and its share, which is in it already."""
    inputs = inputs.view(len(getattr(owner, DOWN)), used.numel(), -1)
    experts, tokens = (inputs.any(-1) & used.flatten().to(inputs.device)).nonzero(as_tuple=True)
    return [inputs[experts, tokens], experts[:, None], inputs.new_ones(len(experts), 1)]

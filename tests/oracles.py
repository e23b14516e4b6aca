"""What other libraries make of a checkpoint."""

import json
import re
from contextlib import contextmanager
from hashlib import sha256

import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@contextmanager
def editing(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): sha256(p.read_bytes()).hexdigest() for p in folder.rglob("*") if p.is_file()
    }


def group_for(quantization, name):
    """The config group that compressed-tensors' own matching gives a module; None if it is ignored."""
    if any(match_name(name, entry) for entry in quantization.ignore):
        return None
    groups = quantization.config_groups.values()
    (group,) = [g for g in groups if any(match_name(name, target) or target == "Linear" for target in g.targets)]
    return group


def decompressed(folder):
    """Every weight of a compressed-tensors checkpoint, decoded by that library as its config says."""
    tensors = tiny.load(folder)
    quantization = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    for name in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        group = group_for(quantization, name)
        assert group is group_for(quantization, name.replace("model.language_model.", "language_model.model."))
        state = {n[len(name) + 1 :]: tensors.pop(n) for n in list(tensors) if n.startswith(f"{name}.weight")}
        if state["weight_scale"].dtype != torch.float8_e4m3fn:
            state["weight_scale"] = state["weight_scale"].float()
        tensors[f"{name}.weight"] = BaseCompressor.get_value_from_registry(group.format).decompress(state, group)[
            "weight"
        ]
    return tensors


def relative_error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


def loaded(folder, **options):
    """The model in stock transformers, with nothing missing or unexpected but an MTP head, which it never loads."""
    config = config_of(folder)
    model, info = tiny.model_class(config).from_pretrained(folder, output_loading_info=True, **options)
    head = re.compile(rf"mtp\.|model\.layers\.{config.get('num_hidden_layers')}\.")
    assert not info["missing_keys"] and not info["mismatched_keys"]
    assert not [name for name in info["unexpected_keys"] if not head.match(name)]
    return model


def log_probabilities(model, ids=None):
    ids = torch.randint(0, 200, (2, 48), generator=torch.Generator().manual_seed(0)) if ids is None else ids
    with torch.no_grad():
        return model(input_ids=ids).logits.float().log_softmax(-1)


def kl(reference, candidate, ids=None):
    p, q = (log_probabilities(model, ids) for model in (reference, candidate))
    return float((p.exp() * (p - q)).sum(-1).mean())

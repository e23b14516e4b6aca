"""Write ckpt_surgeon/families/allow_list.json: the layers that vLLM and transformers load quantized, by architecture.

    python scripts/tiny_models.py MODELS                      # every architecture that transformers can generate with
    python scripts/derive_allow_list.py vllm MODELS/*         # beside the official vLLM 0.36; no GPU is needed
    python scripts/derive_allow_list.py transformers MODELS/*

Each kind of layer is quantized as a build would do it, and loaded by the engine. It is allowed if the engine's weights
then equal those that it gets from the 16-bit model. An architecture whose 16-bit model does not load stays unlisted.
"""

import inspect
import json
import re
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import vllm_loader
from safetensors.torch import save_file
from vllm_loader import Weights, decoded_weights, differences

import ckpt_surgeon as surgeon
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import Config, untied, with_quantization
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.dialects.compressed import NEW_CONFIG
from ckpt_surgeon.dialects.layout import declare, to_compressed
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families import allow_list
from ckpt_surgeon.families.allow_list import BLOCKS, FORMS, PACKED, ROWS, path_of
from ckpt_surgeon.passes.modules import with_tied_lm_head
from ckpt_surgeon.passes.quantize import Encoded

Kind = list[Module]  # a fused group, in all layers that have it
Entry = dict[str, Any]
_ENCODINGS = {PACKED: ENCODINGS["int4"]._replace(block=(1, 32)), BLOCKS: ENCODINGS["fp8-block"]}
_ENCODINGS[ROWS] = ENCODINGS["fp8-channel"]
_FIRST_MARK = 0x3000  # as the bits of a small BF16 number


def write(folder: Path, tensors: Weights, config: Config) -> Path:
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tensors_of(checkpoint: Checkpoint) -> Weights:
    return {name: tensor.torch().clone() for name, tensor in checkpoint.tensors.items()}


def uneven(checkpoint: Checkpoint, folder: Path, untie: bool) -> Checkpoint:
    """A copy whose rows and blocks differ in size, so that a misplaced scale shows."""
    if untie:
        checkpoint = checkpoint.edit("untie", put=with_tied_lm_head(checkpoint), config=untied(checkpoint.config))
    tensors = tensors_of(checkpoint)
    for module in checkpoint.modules.values():
        if len(module.shape) > 1 and (module.role in roles.PROJECTIONS or module.is_lm_head):
            rows, columns = (torch.arange(size) // 128 for size in module.shape[-2:])
            sizes = 2 ** ((rows[:, None] + 2 * columns) % 3 + torch.rand(*module.shape[:-1], 1)) / 4
            tensors[module.tensor_name(module.weight_part)] *= sizes
    return surgeon.open(write(folder, tensors, checkpoint.config))


def kinds_in(checkpoint: Checkpoint) -> list[Kind]:
    modules = [m for m in checkpoint.modules.values() if m.role in roles.PROJECTIONS or m.is_lm_head]
    kinds: dict[frozenset[str], Kind] = {}
    for group in fused_groups(m for m in modules if m.is_matrix or stacks.splittable(m)):
        kinds.setdefault(frozenset(map(path_of, group)), []).extend(group)
    return list(kinds.values())


def paths_in(kinds: list[Kind]) -> set[str]:
    return {path_of(module) for kind in kinds for module in stacks.split(kind)}


def quantized(source: Checkpoint, kinds: list[Kind], form: str) -> Checkpoint:
    modules = [module for kind in kinds for module in kind]
    encoded = Encoded(stacks.split(modules), _ENCODINGS[form], source.dtype).modules
    return declare(to_compressed(source.edit("trial", put=encoded, drop=modules)))


def can_hold(source: Checkpoint, kind: Kind, form: str) -> bool:
    """Whether this model's shapes allow a trial. No engine takes an LM head in blocks."""
    try:
        labels = {m.label for m in Encoded(stacks.split(kind), _ENCODINGS[form], source.dtype).modules}
    except SurgeonError:
        return False
    return labels == {_ENCODINGS[form].label} and not (form == BLOCKS and kind[0].is_lm_head)


def failures(
    source: Checkpoint,
    batches: list[list[Kind]],
    forms: tuple[str, ...],
    load: Callable[[Path], Weights],
    scratch: Path,
) -> dict[str, list[str]]:
    """By path, the forms that the engine refuses or loads wrongly. The kinds of a batch are first tried together."""
    original = load(source.base.source.path)

    def failing(kinds: list[Kind], form: str) -> list[Kind]:
        if not kinds:
            return []
        trial = quantized(source, kinds, form)
        try:
            problem = differences(original, load(write(scratch / "trial", tensors_of(trial), trial.config)))[:2]
        except Exception as error:
            problem = [repr(error)[:200]]
        if problem and len(kinds) > 1:
            return failing(kinds[::2], form) + failing(kinds[1::2], form)
        if problem:
            print(f"  {path_of(kinds[0][0])} fails in {form}: {problem}", flush=True)
        return kinds if problem else []

    failed: dict[str, list[str]] = {}
    for form in forms:
        # What has failed in another form will probably fail again, and spoil its batch.
        suspects = [kind for batch in batches for kind in batch if paths_in([kind]) & failed.keys()]
        batches = [[kind for kind in batch if kind not in suspects] for batch in batches] + [[k] for k in suspects]
        for batch in batches:
            for path in paths_in(failing([kind for kind in batch if can_hold(source, kind, form)], form)):
                failed.setdefault(path, []).append(form)
    return failed


# vLLM


class Layer(NamedTuple):
    """A layer of vLLM's model."""

    stored: set[str]  # the names of the modules that are loaded into it
    prefix: str | None  # under which it asks the config for its scheme. None if it does not ask.
    parts: list[str]  # the same for each of the layers that it fuses, if the class lists them
    is_read_directly: bool  # its parent's code uses `.weight`, which holds codes once it is quantized


def trace(source: Checkpoint, scratch: Path) -> list[Layer]:
    """Fill each stored matrix with a number of its own, and see where the numbers arrive."""
    tensors, names = tensors_of(source), {}
    for mark, module in enumerate(source.modules.values(), _FIRST_MARK):
        if len(module.shape) > 1 and module.weight.dtype == "BF16":
            tensors[module.tensor_name(module.weight_part)].view(torch.int16).fill_(mark)
            names[mark] = module.name
    package = import_module("vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors")
    method, asked = package.CompressedTensorsConfig.get_quant_method, {}

    def recording(config: Any, layer: torch.nn.Module, prefix: str) -> Any:
        parent, dot, leaf = prefix.rpartition(".")
        asked[layer] = prefix, [parent + dot + part for part in config.packed_modules_mapping.get(leaf, [])]
        return method(config, layer, prefix)

    config = with_quantization(source.config, NEW_CONFIG | {"config_groups": {}})
    with patch.object(package.CompressedTensorsConfig, "get_quant_method", recording):
        model = vllm_loader.load(write(scratch / "marks", tensors, config))
    layers = []
    for name, layer in model.named_modules():
        matrices = [value.data for value in layer.parameters(recurse=False) if value.ndim > 1 and not value.is_meta]
        marks = {mark for value in matrices for mark in value.bfloat16().view(torch.int16).unique().tolist()}
        if stored := {names[mark] for mark in marks & names.keys()}:
            parent, _, leaf = name.rpartition(".")
            layers.append(
                Layer(stored, *asked.get(layer, (None, [])), _reads_weight(model.get_submodule(parent), leaf))
            )
    # A tower that only text is served without is built, but is not among the model's modules.
    held = set(model.modules())
    return layers + [Layer(set(), *asked[layer], False) for layer in asked if layer not in held]


def _reads_weight(parent: torch.nn.Module, leaf: str) -> bool:
    code = "".join(inspect.getsource(cls) for cls in type(parent).__mro__ if cls.__module__.startswith("vllm."))
    return bool(re.search(rf"self\.{leaf}\.weight\b(?! = )", code))


def _tail(name: str) -> str:
    """A name from its list of layers on, with * for the layer's number. Outside the layers, its last piece."""
    match = re.search(r"(\w+)\.\d+\.(.+)", name)
    return f"{match[1]}.*.{match[2]}" if match else name.rpartition(".")[2]


def _name_to_add(module: Module, layer: Layer) -> str | None:
    """vLLM's name for a layer, if the patterns for its stored modules do not match it."""
    assert layer.prefix
    if module.role == roles.EXPERTS:
        is_matched = re.fullmatch(rf"{module.place.list_name}\.\*\.(\w+\.)?experts", _tail(layer.prefix))
        return None if is_matched else _tail(layer.prefix)
    stored = set(map(_tail, layer.stored))
    is_matched = _tail(layer.prefix) in stored or (layer.parts and stored >= set(map(_tail, layer.parts)))
    return None if is_matched else _tail(layer.prefix)


def _fused_paths(source: Checkpoint, layers: list[Layer]) -> set[tuple[str, ...]]:
    """The layers that vLLM fuses, where no name rule says so already."""
    fused = set()
    for layer in layers:
        modules = [source.modules[name] for name in layer.stored]
        is_known = len({module.group for module in modules}) == 1 and not modules[0].place.is_fusion_guessed
        if len(modules) > 1 and not is_known and any(module.role in roles.PROJECTIONS for module in modules):
            fused.add(tuple(sorted(set(map(path_of, modules)))))
    return fused


def _towers_to_ignore(source: Checkpoint, layers: list[Layer]) -> set[str]:
    """vLLM's names for towers that it renames, and whose layers the patterns for the language model could match."""
    stored = {module.place.path.partition(".")[0] for module in source.modules.values() if module.role == roles.VISION}
    in_text = {piece for layer in layers if layer.stored for piece in (layer.prefix or "").split(".")}
    prefixes = [layer.prefix.split(".") for layer in layers if not layer.stored and layer.prefix]
    matched = [pieces for pieces in prefixes if "layers" in pieces and stored.isdisjoint(pieces)]
    return (
        {piece for pieces in matched for piece in [piece for piece in pieces if piece not in in_text][:1]}
        if stored
        else set()
    )


def in_vllm(checkpoint: Checkpoint, scratch: Path) -> Entry:
    try:
        layers = trace(source := uneven(checkpoint, scratch / "source", untie=True), scratch)
    except Exception:  # Some classes insist on a tied head.
        layers = trace(source := uneven(checkpoint, scratch / "source", untie=False), scratch)
    layer_of = {name: layer for layer in layers for name in layer.stored}
    entry: Entry = {"seen": set(), "no_config": set(), "no_name": set(), "read_directly": set(), "names": {}}
    for path, module in ((allow_list.HEAD, source.lm_head), (allow_list.EMBEDDING, source.embedding)):
        if not module or module.name not in layer_of or layer_of[module.name].prefix is None:
            entry["no_config"].add(path)
    together, alone = [], []
    for kind in kinds_in(source):
        found = [(module, layer_of[module.name]) for module in kind if module.name in layer_of]
        if not found or paths_in([kind]) <= entry["no_config"]:
            continue
        for module, layer in found:
            if layer.prefix is None:
                continue
            if module.role != roles.LM_HEAD and layer.is_read_directly:
                entry["read_directly"] |= paths_in([[module]])
            has_number = module.is_lm_head or re.match(rf"\D+\.{module.place.layer}\.", layer.prefix)
            if not layer.prefix or not has_number:
                entry["no_name"] |= paths_in([[module]])
            elif name := _name_to_add(module, layer):
                entry["names"] |= dict.fromkeys(paths_in([[module]]), name)
        entry["seen"] |= paths_in([kind])
        if not paths_in([kind]) & entry["no_name"]:
            # A layer that does not ask for its scheme may yet be decoded while it loads.
            (alone if any(layer.prefix is None for _, layer in found) else together).append(kind)
    if not source.family:  # which states its fused groups itself
        entry |= {"fused": _fused_paths(source, layers), "towers": _towers_to_ignore(source, layers)}
    # The trials' configs need these.
    allow_list.entries("vllm")[allow_list.key_of(source.config).lower()] = {
        key: entry.get(key, ()) for key in ("names", "towers")
    }
    batches = [together, *([kind] for kind in alone)]
    return entry | {"fails": failures(source, batches, FORMS, _vllm_weights, scratch)}


def _vllm_weights(folder: Path) -> Weights:
    return decoded_weights(vllm_loader.load(folder))


# transformers


def in_transformers(checkpoint: Checkpoint, scratch: Path) -> Entry:
    source = uneven(checkpoint, scratch / "source", untie=True)
    kinds = kinds_in(source)
    failed = failures(source, [kinds], (PACKED, ROWS), _transformers_weights, scratch)
    # It reads FP8 in blocks as it reads rows, except in experts, for which there is a rule.
    return {
        "seen": paths_in(kinds),
        "fails": {path: forms + [BLOCKS] * (ROWS in forms) for path, forms in failed.items()},
    }


def _transformers_weights(folder: Path) -> Weights:
    """The weights that it computes with. It decodes some of them only at the first call."""
    config = json.loads((folder / "config.json").read_text())
    model = getattr(import_module("transformers"), config["architectures"][0]).from_pretrained(folder)
    with torch.no_grad():
        if not model(input_ids=torch.arange(8)[None], use_cache=False).logits.isfinite().all():
            raise ValueError("The logits are not finite.")
    return decoded_weights(model)


def derive(engine: str, folder: Path) -> None:
    """Replace what the list says of this engine and this model's architecture."""
    print(folder.name, flush=True)
    torch.manual_seed(0)
    checkpoint = surgeon.open(folder)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            entry = (in_vllm if engine == "vllm" else in_transformers)(checkpoint, Path(scratch))
    except Exception as error:
        return print(f"  stays unlisted: {error!r:.300}", flush=True)
    entries = json.loads(allow_list.FILE.read_text())
    entries.setdefault(engine, {})[allow_list.key_of(checkpoint.config)] = {k: v for k, v in entry.items() if v}
    sections = []
    for name, section in sorted(entries.items()):
        lines = [
            f"{json.dumps(k)}: {json.dumps(v, default=sorted, sort_keys=True)}" for k, v in sorted(section.items())
        ]
        sections.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
    allow_list.FILE.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("vllm", "transformers"):
        sys.exit(__doc__)
    if sys.argv[1] == "vllm":
        vllm_loader.start()
    else:
        import_module("transformers.quantizers.quantizer_compressed_tensors")
        import_module("transformers.models.llava.modeling_llava")
        import_module("transformers.integrations.compressed_tensors")
    vllm_loader.in_own_process(derive, [(sys.argv[1], Path(name)) for name in sys.argv[2:]])

"""The vLLM command for a checkpoint, with the version and the cautions that apply to it."""

import json
from dataclasses import dataclass

from ckpt_surgeon.checks.check import check
from ckpt_surgeon.checks.structure import structure_findings
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.dialects import patched
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import shell_word

_OLDEST_TRIED = "0.19"
_MTP_FAULTS = ("mtp-incomplete", "mtp-undeclared")


@dataclass
class Serving:
    command: str
    min_vllm: str
    reason: str
    cautions: list[str]


def engine_needed(checkpoint: Checkpoint) -> tuple[str, str]:
    """The oldest vLLM that takes these schemes, and why."""
    if patched.needs_patch(checkpoint, dialect_of(checkpoint)):
        return _OLDEST_TRIED, "in the community's patched image only"
    if dialect_of(checkpoint).name == COMPRESSED:
        experts = {m.scheme for m in checkpoint.modules.values() if m.role == roles.EXPERTS}
        if any(scheme.codec.is_integer and not scheme.symmetric for scheme in experts):
            return "0.24", "for asymmetric INT4 experts"
        if checkpoint.lm_head and checkpoint.lm_head.scheme.quantized:
            return "0.23", "for the quantized LM head"
    return _OLDEST_TRIED, "if that release knows the architecture"


def serving(checkpoint: Checkpoint, location: str, drafter: Checkpoint | None = None) -> Serving:
    cautions = _cautions(checkpoint)
    # What is being built has been checked already.
    faults = (
        [f for f in check(checkpoint) if f.severity == "error" or f.code == "activation-order"]
        if checkpoint.opened_as is None
        else []
    )
    if faults:
        cautions.insert(0, f"A stock engine will not run this as it is. {faults[0].message} See 'ckpt-surgeon check'.")
    words = ["vllm", "serve", *_model_words(location, checkpoint)]
    if checkpoint.base.native:
        words += ["--tokenizer-mode", "mistral", "--config-format", "mistral", "--load-format", "mistral"]
    if "vision_config" in checkpoint.config and all(m.role != roles.VISION for m in checkpoint.modules.values()):
        words.append("--language-model-only")
    if drafter:
        words += ["--speculative-config", json.dumps(_dflash(checkpoint, drafter))]
    elif checkpoint.mtp_modules and (problem := mtp_problem(checkpoint)):
        cautions.append(f"The command leaves MTP off: {problem}. See 'ckpt-surgeon check'.")
    elif checkpoint.mtp_modules:
        words += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})]
    return Serving(" ".join(map(shell_word, words)), *engine_needed(checkpoint), cautions)


def _model_words(location: str, checkpoint: Checkpoint) -> list[str]:
    source = checkpoint.base.source
    if location == source.label and source.path is None and source.hub_id and source.commit:
        return [source.hub_id, "--revision", source.commit]
    if location == source.label and source.path and source.path.is_file():
        location = str(source.path.parent)
    return [f"./{location}" if location.startswith("-") else location]


def mtp_problem(checkpoint: Checkpoint) -> str | None:
    base, family = checkpoint.base, checkpoint.family
    if not family or not family.has_mtp:
        return "this architecture's head is not known"
    if checkpoint.opened_as is None and not base.indexes(
        name for module in checkpoint.mtp_modules for name in module.tensors
    ):
        return "the index does not list the head"
    dialect = dialect_of(checkpoint)
    layers = [module for module in checkpoint.mtp_modules if module.role in roles.PROJECTIONS and dialect.is_understood]
    if not checkpoint.patched_layout and not all(agrees(m, dialect.declared(m.name, m.place)) for m in layers):
        return "the config declares the head in another scheme"
    if any(m.flaw for m in checkpoint.mtp_modules) or any(
        f.code in _MTP_FAULTS for f in structure_findings(checkpoint)
    ):
        return "the head is incomplete, or the config does not declare it"
    return None


def _cautions(checkpoint: Checkpoint) -> list[str]:
    schemes = {module.scheme for module in checkpoint.modules.values()}
    cautions = []
    if _has_negative_scales(checkpoint):
        cautions.append("Leave VLLM_MARLIN_INPUT_DTYPE=int8 unset: it misreads the negative scales in this checkpoint.")
    in_blocks = any(scheme.in_blocks for scheme in schemes)
    if in_blocks and engine_needed(checkpoint)[0] == _OLDEST_TRIED:
        cautions.append("On vLLM 0.19 with a Blackwell GPU, set VLLM_USE_DEEP_GEMM=0.")
    if any(scheme.block[1] > 1 for scheme in schemes):
        cautions.append(
            "Before using --tensor-parallel-size N, run 'ckpt-surgeon check --tp N': blocks must not be cut."
        )
    if any(m.role == roles.MTP_PROJECTION and m.scheme.quantized for m in checkpoint.mtp_modules):
        cautions.append("The MTP projection is quantized, which gives 0% acceptance in some engines. See 'add-mtp -o'.")
    return cautions


def _has_negative_scales(checkpoint: Checkpoint) -> bool:
    """About half of AutoRound's are, so one module of each scheme tells."""
    examples = {m.scheme: m for m in checkpoint.modules.values() if m.scheme.codec.is_integer and not m.flaw}
    scales = [module.parts.get("scales") or module.parts["weight_scale"] for module in examples.values()]
    return any((scale.floats(0, min(scale.height, 32)) < 0).any() for scale in scales)


def _dflash(checkpoint: Checkpoint, drafter: Checkpoint) -> dict[str, object]:
    model, config = checkpoint.settings, drafter.config
    nested = config.get("dflash_config")
    # The speculators library nests the drafter's dimensions, and counts hidden states where DFlash counts layers.
    inner = config.get("transformer_layer_config")
    draft = config | (inner if isinstance(inner, dict) else {}) | (nested if isinstance(nested, dict) else {})
    if (
        nested is None
        and "dflash" not in f"{config.get('architectures')}{config.get('speculators_model_type')}".lower()
    ):
        raise SurgeonError(f"{drafter.label} is no DFlash drafter: its config has no dflash_config.")
    depth = count(model, "num_hidden_layers")
    sizes = {
        "hidden size": (count(draft, "target_hidden_size", "hidden_size"), count(model, "hidden_size")),
        "vocabulary": (count(draft, "vocab_size"), count(model, "vocab_size")),
        "depth": (count(draft, "num_target_layers") or depth, depth),
    }
    for what, (theirs, ours) in sizes.items():
        if theirs != ours:
            raise SurgeonError(f"The drafter {drafter.label} is for a {what} of {theirs}, but the model's is {ours}.")
    for key, limit in (("target_layer_ids", depth), ("aux_hidden_state_layer_ids", depth + 1)):
        layers = draft.get(key) or []
        if not isinstance(layers, list) or not all(type(layer) is int and 0 <= layer < limit for layer in layers):
            raise SurgeonError(f"The drafter {drafter.label} reads layers {layers!s:.80}, but the model has {depth}.")
    source = drafter.base.source
    location = {"model": source.label} if source.path else {"model": source.hub_id, "revision": source.commit}
    return {"method": "dflash", **location, "num_speculative_tokens": max(1, (count(draft, "block_size") or 16) - 1)}

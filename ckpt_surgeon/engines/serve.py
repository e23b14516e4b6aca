"""The command that serves a checkpoint on its target, with the version and the cautions that go with it.

The parsers for thinking and tool calls go by the chat template, since a fine-tune may write other forms than its base.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint, is_any_drafter, is_known_drafter
from ckpt_surgeon.checks.check import check
from ckpt_surgeon.checks.settings import drafter_misfits
from ckpt_surgeon.checks.structure import structure_findings
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.catalogue import usual_fix
from ckpt_surgeon.core.finding import merged
from ckpt_surgeon.core.target import SGLANG, VLLM, version_text
from ckpt_surgeon.dialects import integer
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.drafting import drafting, require_matching_drafter
from ckpt_surgeon.engines.rule import OLDEST, Deployment, Violation
from ckpt_surgeon.engines.rules import drafters as drafter_rules
from ckpt_surgeon.families.deepseek import DeepSeek, Glm
from ckpt_surgeon.families.drafters import DFLASH
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.others import NemotronH
from ckpt_surgeon.families.qwen import Qwen35
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.units import shell_word

MTP_DRAFTS = 2
_MTP_FAULTS = ("mtp-incomplete", "mtp-undeclared")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model")
_PROCESSOR_FILES = (files.IMAGE_PROCESSOR, files.PROCESSOR)
_LENIENT_SINCE = (0, 31)
_SAMPLED_DRAFTS_SINCE = (0, 21)


@dataclass
class Requirements:
    engine: str
    min_version: str  # of that engine
    reason: str
    tp_sizes: list[int]  # the usual sizes of tensor parallelism at which the checkpoint is right
    tp_sizes_after_rebuild: list[int]  # further ones that a build for that size reaches


@dataclass
class Serving(Requirements):
    command: str
    summary: str  # of the command's limits
    cautions: list[str]
    other_gpus: list[str]  # those of the cautions that hold only on GPUs or releases that the user has not named


class Load(NamedTuple):
    """What the server is to hold. None stands for the usual value."""

    context: int | None = None
    drafts: int | None = None
    streams: int | None = None
    memory: int | None = None  # the budget, on all GPUs
    allowance: int | None = None
    fp8_cache: bool = False
    text_only: bool = False
    table_on_disk: bool = False  # Flash-Next's
    drafter: Checkpoint | None = None  # in place of the MTP head


class Limits(NamedTuple):
    """How the command bounds the engine. `analysis/serve_limits.py` works them out."""

    sequences: int
    share: float  # of each GPU's memory
    cache_bytes: int | None = None  # on each GPU. vLLM then only checks that the share is free.
    summary: str = ""
    cautions: tuple[str, ...] = ()


class _Location(NamedTuple):
    path_or_id: str
    revision: str | None


def requirements(
    checkpoint: Checkpoint, drafter: Checkpoint | None = None, samples_drafts: bool = False
) -> Requirements:
    deployment = Deployment.of(checkpoint)
    served = [deployment, Deployment.of(drafter)] if drafter else [deployment]
    version, reason = max((advice.minimum_version(each.on(checkpoint.target)) for each in served), key=itemgetter(0))
    if samples_drafts and version < _SAMPLED_DRAFTS_SINCE:
        version, reason = _SAMPLED_DRAFTS_SINCE, "for draft_sample_method"
    if integer.needs_patch(checkpoint, deployment.dialect):
        version = OLDEST[VLLM]
        reason = "in the community's patched image only"
    sizes = advice.right_tp_sizes(deployment)
    further = [size for size in advice.buildable_tp_sizes(deployment) if size not in sizes]
    return Requirements(deployment.engine_name, version_text(version), reason, sizes, further)


def missing_files(checkpoint: Checkpoint) -> list[str]:
    """Sentences on the files that a server needs and the checkpoint lacks."""
    if is_any_drafter(checkpoint):
        return []  # It uses those of its target.
    sentences, is_sglang = [], checkpoint.target.engine == SGLANG
    if not any(name.startswith(_TOKENIZER_FILES) for name in checkpoint.files):
        flag = "--tokenizer-path" if is_sglang else "--tokenizer"
        sentences.append(
            "There is no tokenizer (such as tokenizer.json), so the server will not start. "
            f"Copy the original model's, or serve with {flag} ORIGINAL."
        )
    if lacks_processor(checkpoint):
        effect = "the server will not start" if is_sglang else "the command serves text only"
        sentences.append(
            f"There is a vision tower but no processor config (preprocessor_config.json), so {effect}. "
            "Copy the original model's."
        )
    return sentences


def lacks_processor(checkpoint: Checkpoint) -> bool:
    is_multimodal = (
        "vision_config" in checkpoint.config and not checkpoint.base.native and bool(vision_modules(checkpoint))
    )
    return is_multimodal and checkpoint.files.keys().isdisjoint(_PROCESSOR_FILES)


def serving(checkpoint: Checkpoint, location: str, load: Load, limits: Limits) -> Serving:
    drafter = load.drafter
    deployment, is_sglang = Deployment.of(checkpoint), checkpoint.target.engine == SGLANG
    faults, cautioned = advice.faults(deployment), advice.cautions(deployment)
    cautions = [*_damage(checkpoint), *missing_files(checkpoint), *limits.cautions]
    cautions += [*_fault_sentences(faults, deployment), *(violation.text for violation in cautioned)]
    workarounds = dict.fromkeys(violation.workaround for violation in faults + cautioned if violation.workaround)

    model = _model(checkpoint, location)
    is_drafter = is_known_drafter(checkpoint)
    served = _Location("MODEL", None) if is_drafter else model
    words = (_sglang_words if is_sglang else _vllm_words)(checkpoint, served, load, limits)
    words += [flag for workaround in workarounds for flag in workaround.flags]
    parsers, parser_cautions = parser_flags(checkpoint)
    words += parsers
    if drafter:
        require_matching_drafter(checkpoint, drafter)
        words += _drafter_words(drafter, _model(drafter, drafter.label), is_sglang)
        cautions += _drafter_cautions(drafter, checkpoint)
    elif is_drafter:
        words += _drafter_words(checkpoint, model, is_sglang)
        cautions += filter(None, [drafting(checkpoint).caution])
        cautions.append("MODEL is the model that it drafts for. 'inspect MODEL --drafter' gives the whole command.")
    elif checkpoint.mtp_modules and (problem := mtp_problem(checkpoint)):
        cautions.append(f"The command leaves MTP off: {problem}. See 'ckpt-surgeon check'.")
    elif checkpoint.mtp_modules and load.drafts != 0 and not any(way.without_drafts for way in workarounds):
        words += _mtp_words(checkpoint, model, load.drafts or MTP_DRAFTS)
    environment = [setting for workaround in workarounds for setting in workaround.environment]
    command = " ".join([*environment, *map(shell_word, words)])
    other_gpus = [*parser_cautions, *advice.on_other_gpus(deployment)]
    cautions = list(dict.fromkeys(cautions + other_gpus))
    needs = vars(requirements(checkpoint, drafter, samples_drafts="draft_sample_method" in words[-1]))
    return Serving(**needs, command=command, summary=limits.summary, cautions=cautions, other_gpus=other_gpus)


def _fault_sentences(faults: list[Violation], deployment: Deployment) -> Iterator[str]:
    for violation in faults:
        if way := violation.workaround:
            change = "leaves MTP off" if way.without_drafts else f"has {' '.join(way.flags)}"
            yield f"The command {change}, because {violation.text}."
    for is_fatal in (False, True):
        remaining = [fault for fault in faults if not fault.workaround and fault.rule.is_fatal == is_fatal]
        for finding in merged(advice.as_finding(violation, deployment) for violation in remaining):
            fix = (finding.fix or usual_fix(finding.code)).format(source="SRC")
            failure = f"This command fails or answers wrongly. {finding.message} Fix: {fix}"
            yield failure if is_fatal else finding.message


def _damage(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.opened_as:
        return []  # What is being built has been checked already.
    faults = [f for f in check(checkpoint) if f.severity == "error" or f.code == "activation-order"]
    return [f"A stock engine will not run this as it is. {f.message} See 'ckpt-surgeon check'." for f in faults[:1]]


def _model(checkpoint: Checkpoint, location: str) -> _Location:
    source = checkpoint.base.source
    if location == source.label and source.path is None and source.hub_id:
        return _Location(source.hub_id, source.commit)
    if location == source.label and source.path:
        location = str(source.path.parent if source.path.is_file() else source.path)
    return _Location(f"./{location}" if location.startswith("-") else location, None)


def _vllm_words(checkpoint: Checkpoint, model: _Location, load: Load, limits: Limits) -> list[str]:
    words = ["vllm", "serve", model.path_or_id]
    if model.revision:
        words += ["--revision", model.revision]
    if checkpoint.target.ranks > 1:
        words += ["--tensor-parallel-size", str(checkpoint.target.ranks)]
    if checkpoint.base.native:
        words += ["--tokenizer-mode", "mistral", "--config-format", "mistral", "--load-format", "mistral"]
    lacks_tower = "vision_config" in checkpoint.config and not vision_modules(checkpoint)
    if load.text_only or lacks_tower:
        words.append("--language-model-only")
    words += ["--max-model-len", str(load.context or "auto"), "--max-num-seqs", str(limits.sequences)]
    words += ["--gpu-memory-utilization", str(limits.share)]
    if load.table_on_disk:
        words += ["--engram-config", json.dumps({"disk_offload": True})]
    if limits.cache_bytes:
        words += ["--kv-cache-memory-bytes", str(limits.cache_bytes)]
    return [*words, "--kv-cache-dtype", "fp8"] if load.fp8_cache else words


def _sglang_words(checkpoint: Checkpoint, model: _Location, load: Load, limits: Limits) -> list[str]:
    words = ["sglang", "serve", "--model-path", model.path_or_id]
    if model.revision:
        words += ["--revision", model.revision]
    if checkpoint.target.ranks > 1:
        words += ["--tp-size", str(checkpoint.target.ranks)]
    if load.text_only:
        words.append("--language-model-only")
    if load.context:
        words += ["--context-length", str(load.context)]
    words += ["--max-running-requests", str(limits.sequences), "--mem-fraction-static", str(limits.share)]
    return [*words, "--kv-cache-dtype", "fp8_e4m3"] if load.fp8_cache else words


def _mtp_words(checkpoint: Checkpoint, model: _Location, drafts: int) -> list[str]:
    """Neither engine passes the model's revision on to the drafter."""
    assert checkpoint.family
    draft = checkpoint.family.draft(checkpoint.settings)
    if checkpoint.target.engine == SGLANG:
        # What SGLang needs for another kind of head is not known.
        return _sglang_drafting("NEXTN", drafts, model.revision) if draft.method == "mtp" else []
    settings: dict[str, object] = {"method": draft.method, "num_speculative_tokens": draft.tokens or drafts}
    if draft.method == "mtp" and Deployment.of(checkpoint).version >= _SAMPLED_DRAFTS_SINCE:
        settings["draft_sample_method"] = "probabilistic"
    return _vllm_drafting(settings, model.revision)


def _drafter_words(drafter: Checkpoint, location: _Location, is_sglang: bool) -> list[str]:
    (method, tokens, _), (path, revision) = drafting(drafter), location
    if is_sglang:
        return _sglang_drafting(method.upper(), tokens, revision, "--speculative-draft-model-path", path)
    return _vllm_drafting({"method": method, "model": path, "num_speculative_tokens": tokens}, revision)


def _vllm_drafting(settings: dict[str, object], revision: str | None) -> list[str]:
    return ["--speculative-config", json.dumps(settings | ({"revision": revision} if revision else {}))]


def _sglang_drafting(algorithm: str, drafts: int, revision: str | None, *more: str) -> list[str]:
    words = ["--speculative-algorithm", algorithm, *more]
    if algorithm != DFLASH.method.upper():
        words += ["--speculative-num-steps", str(drafts), "--speculative-eagle-topk", "1"]
        words += ["--speculative-num-draft-tokens", str(drafts + 1)]
    return [*words, "--speculative-draft-model-revision", revision] if revision else words


def _drafter_cautions(drafter: Checkpoint, model: Checkpoint) -> list[str]:
    drafter = replace(drafter, target=model.target)
    faults = [f.message for f in merged([*check(drafter), *advice.findings(drafter)]) if f.severity == "error"]
    sentences = [f"The drafter has a fault. {message} See 'ckpt-surgeon check'." for message in faults[:1]]
    sentences += [
        violation.text for violation in advice.cautions(Deployment.of(drafter)) if violation.rule in drafter_rules.RULES
    ]
    sentences += drafter_misfits(drafter, model)
    return [*sentences, *filter(None, [drafting(drafter).caution])]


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


class Parser(NamedTuple):
    vllm: str
    sglang: str
    markers: tuple[str, ...]  # A template that writes this form holds all of them.
    families: tuple[type[Family], ...] = ()  # empty for any


_QWEN = (Qwen35, FlashNext)
_QWEN_THINKING = Parser("qwen3", "qwen3", ("<think>", "enable_thinking"))
_QWEN_TOOLS = Parser("qwen3_coder", "qwen3_coder", ("<function=", "<parameter="))
# The first that fits is taken. Templates of models that never think may mention <think>, to strip it from a history.
_REASONING = (
    Parser("glm45", "glm45", ("<think>",), (Glm,)),
    Parser("deepseek_v3", "deepseek-v3", ("<think>", "thinking"), (DeepSeek,)),
    Parser("nemotron_v3", "nemotron_3", ("<think>",), (NemotronH,)),
    Parser("gemma4", "gemma4", ("<|channel>",)),
    Parser("mistral", "mistral", ("[THINK]",)),
    Parser("qwen3", "qwen3", ("<think>",), _QWEN),
    _QWEN_THINKING,
    Parser("deepseek_r1", "deepseek-r1", ("assistant\\n<think>\\n'",)),
    Parser("deepseek_r1", "deepseek-r1", ("<\uff5cAssistant\uff5c><think>",)),
)
_TOOL_CALLS = (
    _QWEN_TOOLS,
    Parser("glm47", "glm47", ("<arg_key>", "<tool_call>{function-name}<arg_key>")),
    Parser("glm45", "glm", ("<arg_key>",)),
    Parser("deepseek_v32", "deepseekv32", ("<\uff5cDSML\uff5cfunction_calls>",)),
    Parser("deepseek_v3", "deepseekv3", ("<\uff5ctool\u2581calls\u2581begin\uff5c>", "```json")),
    Parser("deepseek_v31", "deepseekv31", ("<\uff5ctool\u2581calls\u2581begin\uff5c>",)),
    Parser("gemma4", "gemma4", ("<|tool_call>",)),
    Parser("mistral", "mistral", ("[TOOL_CALLS]",)),
    Parser("hermes", "qwen", ("<tool_call>",)),
)


def parser_flags(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The flags for the target's engine, and cautions about them."""
    family = type(checkpoint.family)
    is_sglang = checkpoint.target.engine == SGLANG
    # Mistral's own tokenizer library has the template built in.
    template = "[TOOL_CALLS]" if checkpoint.base.native else _chat_templates(checkpoint)
    if not template:
        return [], []
    reasoning, tools = _first_fitting(_REASONING, template, family), _first_fitting(_TOOL_CALLS, template, family)
    flags, cautions = [], []
    # Earlier releases refuse a parser whose tokens the tokenizer lacks.
    is_lenient = not is_sglang and (checkpoint.target.version or _LENIENT_SINCE) >= _LENIENT_SINCE
    if family in _QWEN and is_lenient and not (reasoning and tools):
        cautions.append(
            "The chat template has no thinking or no tool calls. "
            "If vLLM before 0.31 refuses the command for that, leave out the flags that name a parser."
        )
        if not reasoning:
            # Or the parser would take every reply for thinking.
            flags += ["--default-chat-template-kwargs", json.dumps({"enable_thinking": False})]
        reasoning, tools = reasoning or _QWEN_THINKING, tools or _QWEN_TOOLS
    if reasoning:
        flags += ["--reasoning-parser", reasoning.sglang if is_sglang else reasoning.vllm]
    if tools and is_sglang:
        flags += ["--tool-call-parser", tools.sglang]
    elif tools:
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", tools.vllm]
    return flags, cautions


def _first_fitting(parsers: tuple[Parser, ...], template: str, family: type) -> Parser | None:
    for parser in parsers:
        if (not parser.families or family in parser.families) and all(marker in template for marker in parser.markers):
            return parser
    return None


def _chat_templates(checkpoint: Checkpoint) -> str:
    """All in one text, since tool calls may have a template of their own."""
    try:
        return " ".join(template.text for template in templates.in_use(checkpoint).values())
    except Unreadable:
        return ""

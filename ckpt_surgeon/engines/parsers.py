"""The parsers that turn a model's thinking and its tool calls into fields of a reply.

The chat template shows which forms a model writes, and a fine-tune may write others than its family's releases.
"""

import json
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.target import SGLANG
from ckpt_surgeon.families.deepseek import DeepSeek
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.glm import Glm
from ckpt_surgeon.families.nemotron_h import NemotronH
from ckpt_surgeon.families.qwen3_5 import Qwen35
from ckpt_surgeon.folder import templates
from ckpt_surgeon.storage.jsonfile import Unreadable

_LENIENT_SINCE = (0, 31)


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
            "The chat template lacks this family's thinking or tool calls. "
            "If the tokenizer lacks their tokens too, vLLM before 0.31 refuses the parsers: leave them out."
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

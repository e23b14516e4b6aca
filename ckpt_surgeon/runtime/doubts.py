"""Warnings of what the scores do not show, or show only roughly."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.schemes import scheme_findings
from ckpt_surgeon.runtime.model_source import ModelSource

_USELESS_ACCEPTANCE = 0.1


def about_declaration(checkpoint: Checkpoint) -> Iterator[str]:
    """Weights are decoded here as they are stored. An engine goes by the config."""
    if checkpoint.steps:  # Its config is brought into line when it is saved.
        return
    if codes := sorted({finding.code for finding in scheme_findings(checkpoint) if finding.severity == "error"}):
        yield (
            f"{checkpoint.label} is scored as it is stored, but an engine may refuse or misread it "
            f"({', '.join(codes)}). Run 'ckpt-surgeon check' on it."
        )


def about_pairing(base: ModelSource, candidates: Sequence[ModelSource]) -> Iterator[str]:
    wanted = base.text_config.model_type
    for candidate in candidates:
        if (found := candidate.text_config.model_type) != wanted:
            yield f"{candidate.name} is another kind of model than the reference: {found}, not {wanted}."
        elif base.checkpoint.is_quantized and not candidate.checkpoint.is_quantized:
            yield f"The reference {base.name} is quantized, and {candidate.name} is not. The original goes first."


def about_scores(report: dict[str, Any], context: int | None) -> Iterator[str]:
    """`context` is the one that was asked for."""
    drafts, windows = report["drafts"], report["windows"]
    if context and report["context"] < context:
        yield f"The text fills only {report['context']:,} of the {context:,} tokens of `context`."
    is_cut = report["max_tokens"] and report["max_tokens"] < report["text_tokens"]
    advice = "Raise `max_tokens`, or lower `context`." if is_cut else "Use more text, or a shorter `context`."
    if windows == 1:
        yield f"One window gives no confidence intervals. {advice}"
    elif windows < 10:
        yield f"Intervals from {windows} windows are rough. {advice}"
    if drafts and report["context"] < drafts + 2:
        yield f"No window has the {drafts + 2} tokens that `drafts={drafts}` needs."
    for result in (report["reference"], *report["candidates"]):
        by_position = result.get("mtp_acceptance_by_position")
        if by_position and by_position[0] < _USELESS_ACCEPTANCE:
            yield (
                f"{result['source']}: hardly any drafts are accepted, so its MTP head would slow decoding down. "
                "The head may come from another model, or have shifted norms."
            )

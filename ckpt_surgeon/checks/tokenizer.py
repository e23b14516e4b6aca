"""Findings on the tokenizer, the chat templates, the stop tokens and the processor."""

from collections.abc import Iterator

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.settings import generation_findings
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core.config import GENERATING_CLASS, count
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.tokenizer import MAIN, SETTINGS, Tokenizer, vocabulary_files


def tokenizer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    tokenizer = Tokenizer(checkpoint)
    yield from _broken_templates(tokenizer)
    # Encoders truncate on purpose, and speech models have tokens that they never embed.
    if not _generates_text(checkpoint):
        return
    yield from _absent_files(checkpoint)
    yield from _truncation(tokenizer)
    yield from _tokens_past_embedding(tokenizer)
    yield from _lost_stop_token(tokenizer)
    yield from generation_findings(checkpoint)


def _generates_text(checkpoint: Checkpoint) -> bool:
    if classes := checkpoint.config.get("architectures"):
        return bool(GENERATING_CLASS.search(str(classes)))
    return checkpoint.family is not None


def _absent_files(checkpoint: Checkpoint) -> Iterator[Finding]:
    # A tokenizer of bytes has no vocabulary. An unknown architecture may keep its own in files of any name.
    settings = files.settings(checkpoint, SETTINGS)
    needs_none = "auto_map" in settings or str(settings.get("tokenizer_class")).startswith(("ByT5", "Perceiver"))
    if checkpoint.family and not needs_none and not vocabulary_files(checkpoint):
        yield Finding("warning", "tokenizer-absent", "is absent, and so is every other vocabulary", (MAIN,))
    has_tower = bool(vision_modules(checkpoint))
    if has_tower and checkpoint.config.get("vision_config") and not files.has_image_processor(checkpoint):
        text = "is absent, so the vision model has no settings for its image processor"
        yield Finding("warning", "processor-absent", text, (files.IMAGE_PROCESSOR,))


def _broken_templates(tokenizer: Tokenizer) -> Iterator[Finding]:
    stored, seen_names = templates.templates_of(tokenizer.checkpoint), set()
    if len(stored) > limits.TEMPLATES:
        yield Finding("note", "checks-skipped", f"Only the first {limits.TEMPLATES} chat templates were tried")
    for template in stored[: limits.TEMPLATES]:
        trial = templates.trial(template, tokenizer)
        is_used = template.name not in seen_names
        seen_names.add(template.name)
        if trial.syntax_error:
            # The processor reads the legacy file even where the tokenizer has a template of its own.
            severity: Severity = "error" if is_used or template.file == templates.LEGACY else "warning"
            text = f"{template.title} does not parse ({trial.syntax_error.rstrip('.')})"
            yield Finding(severity, "template-broken", text, (template.file,))
        elif trial.failure and is_used and template.name == templates.DEFAULT:
            # Some templates rightly insist on arguments of their own.
            text = f"{template.title} does not render a plain chat ({trial.failure}), so its stop token is unknown"
            yield Finding("note", "checks-skipped", text, (template.file,))


def _truncation(tokenizer: Tokenizer) -> Iterator[Finding]:
    switched_on = []
    if truncation := tokenizer.main.truncation:
        switched_on.append(f"truncation at {truncation.get('max_length')!s:.20} tokens")
    if tokenizer.main.padding:
        switched_on.append("padding")
    if switched_on:
        text = f"was saved with {' and '.join(switched_on)} switched on"
        yield Finding("warning", "tokenizer-truncates", text, (MAIN,))


def _tokens_past_embedding(tokenizer: Tokenizer) -> Iterator[Finding]:
    checkpoint = tokenizer.checkpoint
    embedding = checkpoint.embedding
    if embedding and len(embedding.shape) == 2:
        rows, table = embedding.shape[0], embedding.name
    else:
        rows, table = count(checkpoint.settings, "vocab_size"), "the embedding"
    past = {text: number for text, number in tokenizer.ids.items() if number >= rows} if rows else {}
    if not past:
        return
    template = templates.default_template(checkpoint)
    special = [tokenizer.named.get(f"{job}_token") for job in ("bos", "eos", "pad", "unk")]
    # Sound releases keep tokens that have no row and that nothing produces: Gemma 3 has one, and InternLM several.
    may_be_spare = len(past) == 1 or (not checkpoint.family and past.keys() <= tokenizer.added.keys())
    is_harmless = may_be_spare and not any(t in special or (template and t in template.text) for t in past)
    text = f"in the tokenizer, whose ids reach {max(past.values())}, while {table} has only {rows} rows"
    subjects = tuple(token[:100] for token in past)
    yield Finding("warning" if is_harmless else "error", "tokens-past-embedding", text, subjects)


def _lost_stop_token(tokenizer: Tokenizer) -> Iterator[Finding]:
    token = templates.turn_end(tokenizer)
    if token is None or (token_id := tokenizer.ids.get(token)) is None:
        return
    start = f"ends a turn in the chat template, but its id {token_id} is not"
    has_generation_config = files.GENERATION in tokenizer.checkpoint.files
    listing = f"in eos_token_id of {files.GENERATION if has_generation_config else 'config.json'}"
    if token_id not in tokenizer.engine_stops:
        yield Finding("warning", "stop-token-lost", f"{start} the tokenizer's eos_token, nor {listing}", (token,))
    elif token_id not in tokenizer.generation_stops:
        text = f"{start} {listing}: vLLM stops there, and transformers' generate does not"
        yield Finding("note", "stop-token-lost", text, (token,))

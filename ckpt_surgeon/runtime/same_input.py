"""The windows that all models of a comparison read, and the refusal of a model that would read them differently."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.text import Text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.reference import SavedReference
from ckpt_surgeon.runtime.windows import Windows, cut, digest, encoded, left_out_by_template, rendered, start_tokens
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.texts.files import Location
from ckpt_surgeon.texts.reading import file_sha256
from ckpt_surgeon.units import counted

DEFAULT_CONTEXT = 512


class Input(NamedTuple):
    windows: Windows
    context: int
    vocabulary_sha256: str
    warnings: list[str]


def input_of(
    base: ModelSource, others: Sequence[ModelSource], text: Text, context: int | None, max_tokens: int | None
) -> Input:
    """Chats are put through the template of `base` for all models."""
    tokenizer = base.tokenizer()
    vocabulary, documents = tokenizer.get_vocab(), rendered(text, tokenizer)
    tokens = encoded(documents, tokenizer)
    warnings = [*text.warnings, *left_out_by_template(text, tokenizer)]
    for other in others:
        theirs = other.tokenizer()
        if theirs.chat_template != tokenizer.chat_template and text.has_chats:
            warnings.append(f"{other.name} lacks the reference's chat template, with which it is scored here.")
        if differing := {token for token, _ in vocabulary.items() ^ theirs.get_vocab().items()}:
            difference = f"its tokenizer differs in {counted(len(differing), 'token')}, such as {min(differing)!r}"
            raise _incomparable(other, base.name, difference)
        if encoded(documents, theirs) != tokens:
            raise _incomparable(other, base.name, "its tokenizer splits the text differently")
        _require_vocabulary_size(other, base.name, base.text_config.vocab_size)
    sources = [base, *others]
    context = context or min([DEFAULT_CONTEXT, *filter(None, map(_longest_window, sources))])
    _require_context(sources, context)
    windows = cut(tokens, start_tokens(tokenizer), context, max_tokens, text.name)
    if (largest := max(int(window.max()) for window in windows.tokens)) >= base.text_config.vocab_size:
        raise SurgeonError(f"{base.name}: its tokenizer gives token {largest:,}, which its embedding does not have.")
    return Input(windows, context, digest(vocabulary), warnings)


def require_saved_input(saved: SavedReference, candidates: Sequence[ModelSource], text: Text | None) -> None:
    """Without a text, the candidates read the tokens in the file."""
    description, name = saved.description, str(saved.path)
    _require_context(candidates, description.context)
    for candidate in candidates:
        tokenizer = candidate.tokenizer()
        if digest(tokenizer.get_vocab()) != description.vocabulary_sha256:
            raise _incomparable(candidate, name, "its tokenizer has another vocabulary")
        _require_vocabulary_size(candidate, name, description.vocabulary_size)
        if text:
            tokens = encoded(rendered(text, tokenizer), tokenizer)
            theirs = cut(tokens, start_tokens(tokenizer), description.context, description.max_tokens, text.name).tokens
            if len(theirs) != len(saved.windows.tokens) or not all(map(torch.equal, theirs, saved.windows.tokens)):
                if text.sha256 != description.text_sha256:
                    raise SurgeonError(
                        f"{name} was saved for another text ({description.text_name}) than {text.name}. Leave out "
                        f"`text` to use the saved one, or run {description.source} on this one with `save_reference`."
                    )
                difference = "its tokenizer or chat template gives other tokens for the text"
                raise _incomparable(candidate, name, f"{difference}. Leave out `text` to use the saved tokens")


def calibrated_on(checkpoint: Checkpoint, starts: Sequence[str], locations: Sequence[Location]) -> bool:
    """Whether a build behind the checkpoint was calibrated on a file with one of these `Text.starts`."""
    records = [each.manifest for each in checkpoint.sources if each.manifest]
    builds = [build for record in records for build in manifest.history(record)]
    builds += manifest.donor_history(checkpoint)
    builds += [donor for build in builds for donor in _objects(build.get("donor_history"))]
    steps = [step for build in builds for step in _objects(build.get("passes")) if step.get("name") == "calibrate"]
    for facts in _objects([step.get("parameters") for step in steps]):
        if isinstance(known := facts.get("text_starts"), list):
            if any(start in known for start in starts):
                return True
        elif facts.get("text_sha256", "") in map(file_sha256, locations):
            return True
    return False


def _objects(value: object) -> list[dict[str, Any]]:
    """A manifest's history is not validated."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _longest_window(source: ModelSource) -> int | None:
    limit = getattr(source.text_config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _require_context(sources: Sequence[ModelSource], context: int) -> None:
    for source in sources:
        if (limit := _longest_window(source)) and context > limit:
            raise SurgeonError(f"{source.name} takes {limit:,} tokens at most. Lower `context`.")


def _require_vocabulary_size(source: ModelSource, reference: str, wanted: int) -> None:
    if (size := source.text_config.vocab_size) != wanted:
        raise _incomparable(source, reference, f"its vocabulary size is {size:,}, not {wanted:,}")


def _incomparable(source: ModelSource, reference: str, difference: str) -> SurgeonError:
    return SurgeonError(
        f"{source.name} cannot be compared with {reference}: {difference}. "
        "Scored alone, each model still gets its perplexity and its MTP acceptance."
    )

"""The base that an adapter's config names: finding it, and holding the user's base against it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder.adapter import AdapterSettings
from ckpt_surgeon.storage.read.opening import HUB_ID, open_checkpoint

# What a name says about the format, and not about the model.
_FORMAT_WORDS = re.compile(r"(?:bf|fp|nvfp|mxfp|int)[0-9]+|[0-9]+bit|bnb|unsloth|awq|gptq|autoround|dynamic|hf|meta")


def open_named_base(adapter: Checkpoint) -> Checkpoint:
    settings = AdapterSettings(adapter)
    if not (name := settings.stored.base_model_name_or_path):
        raise SurgeonError(f"{settings.label} names no base. Give `base`.")
    try:
        return open_checkpoint(_location(name, settings, may_fetch=True) or name)
    except SurgeonError as error:
        raise SurgeonError(f"The base that the adapter names cannot be opened. {error} Give `base`.") from None


def _location(name: str, settings: AdapterSettings, may_fetch: bool) -> str | Path | None:
    """The named folder, the Hub id if the Hub may be asked, or else its snapshot in the Hub cache."""
    revision = settings.stored.revision
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return name
    if not HUB_ID.fullmatch(name):
        return None
    if may_fetch:
        return f"{name}@{revision}" if revision else name
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def remark_on_base(base: Checkpoint, settings: AdapterSettings, allow_different_model: bool) -> Remark:
    """Say which base the adapter names. Where that is at hand, refuse a base whose weights show it to be another."""
    if not (name := settings.stored.base_model_name_or_path):
        return Remark.note("The adapter names no base.")
    said, stored, named = f"The adapter was trained on {name:.200}", base.original, None
    if name in (base.label, base.base.source.hub_id) and settings.stored.revision in (None, base.base.source.commit):
        return Remark.note(f"{said}.")
    with suppress(SurgeonError, OSError, ValueError):
        location = _location(name, settings, may_fetch=not base.base.source.path)
        named = open_checkpoint(location) if location else None
    comparison = lineage.compare(stored, named) if named else None
    if not named or not comparison or not comparison.samples:
        if _has_another_name(base, name):
            return Remark.warning(f"{said}, and {base.label} seems to be another model, going by the names.")
        return Remark.note(f"{said}. That is not at hand, so only the shapes show that it fits {base.label}.")
    if not comparison.differing:
        return Remark.note(f"{said}, whose sampled weights agree with those of {base.label}.")
    problem = (
        f"{said}, and {base.label} has other weights: {len(comparison.differing)} of {len(comparison.samples)} "
        f"sampled modules differ, such as {comparison.differing[0].name}."
    )
    # Calibration, and passes such as an earlier merge, change the weights of the very same base.
    may_be_derived = stored.is_quantized or named.is_quantized or base.base.manifest
    if allow_different_model or (may_be_derived and not comparison.unrelated):
        return Remark.warning(problem)
    raise SurgeonError(f"{problem} `allow_different_model` overrides this.")


def _has_another_name(base: Checkpoint, name: str) -> bool:
    """A folder's name counts only if it starts like the named model's, as Qwen3-8B-Base does beside Qwen3-8B."""

    def words(text: str) -> list[str]:
        pieces = re.split(r"[-_ ]+", text.rstrip("/").rpartition("/")[2].lower())
        return [piece for piece in pieces if not _FORMAT_WORDS.fullmatch(piece)]

    source = base.base.source
    ours, theirs = words(source.name), words(name)
    return ours != theirs and bool(ours[:1] == theirs[:1] or (source.hub_id and HUB_ID.fullmatch(name)))

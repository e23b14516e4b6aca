"""The model card. Its `base_model` metadata and one section are ours, and the rest stays as it is."""

import re

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile, manifest
from ckpt_surgeon.version import VERSION

NAME = "README.md"
_BEGIN, _END = "<!-- ckpt-surgeon -->", "<!-- /ckpt-surgeon -->"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_BASE_MODEL_KEY = re.compile(r"[\"']?base_model(_relation)?[\"']?[ \t]*:")
# These hold for a fine-tune too.
_INHERITED_KEY = re.compile(r"[\"']?(license\w*|language|library_name|pipeline_tag)[\"']?[ \t]*:")
# A YAML line that starts with anything else is blank, a comment, or part of the value above it.
_TOP_LEVEL_KEY = re.compile(r"^(?=[^\s#\]-])", re.MULTILINE)
# Version 0.1.0 wrote the name of a local folder here, which is no Hub id.
_FOLDER_AS_BASE_MODEL = re.compile(r'^base_model:\n- "[^"/\n]*"\n\Z', re.MULTILINE)


def updated(checkpoint: Checkpoint) -> bytes:
    metadata, body = _metadata_and_body(checkpoint)
    before, _, rest = body.partition(_BEGIN)
    if _END in rest:
        metadata = _FOLDER_AS_BASE_MODEL.sub("", metadata)
        body = before + _section(checkpoint) + rest.partition(_END)[2]
    else:
        separator = "\n" if body.endswith("\n") or not body else "\n\n"
        body += separator + _section(checkpoint) + "\n"
    metadata = _with_base_model(metadata, checkpoint)
    card = f"---\n{metadata}---\n{body}" if metadata else body
    return card.encode(errors="surrogateescape")


def with_limits(card: bytes, limits: list[str]) -> bytes:
    """The card, with sentences at the end of our section on where the output does not run rightly."""
    lines = "".join(f"- {limit}\n" for limit in limits)
    text = f"\n### Limits\n\n{lines}" if limits else ""
    before, begin, rest = card.partition(_BEGIN.encode())
    return before + begin + rest.replace(_END.encode(), (text + _END).encode(), 1)


def of_fine_tune(checkpoint: Checkpoint) -> bytes:
    """A new card, with only the licence and the like of the base's, which describes another model."""
    metadata = "".join(filter(_INHERITED_KEY.match, _entries(_metadata_and_body(checkpoint)[0])))
    if hub_id := checkpoint.base.source.hub_id:
        metadata += f"base_model:\n- {jsonfile.quote(hub_id)}\nbase_model_relation: finetune\n"
    return f"---\n{metadata}---\n".encode(errors="surrogateescape") if metadata else b""


def _metadata_and_body(checkpoint: Checkpoint) -> tuple[str, str]:
    """The card's two parts. UTF-16, UTF-32 and line ends of only CR are converted, and other encodings pass through."""
    if NAME not in checkpoint.files:
        return "", ""
    try:
        data = jsonfile.content(checkpoint.files[NAME])
    except jsonfile.TooLarge as error:
        raise SurgeonError(f"{checkpoint.label}: {NAME} {error}.") from None
    text = jsonfile.as_plain_utf8(data).decode(errors="surrogateescape")
    text = text if "\n" in text else text.replace("\r", "\n")
    front_matter = _FRONT_MATTER.match(text)
    return (front_matter[1], text[front_matter.end() :]) if front_matter else ("", text)


def _with_base_model(metadata: str, checkpoint: Checkpoint) -> str:
    """Name the Hub models that the output was made from.

    A local base has no Hub id, and naming only a donor would mislead, so its metadata stays. So does an entry of a
    model that is not quantized before or after, since surgery leaves a fine-tune a fine-tune of the same model.
    """
    if not checkpoint.base.source.hub_id or NAME in checkpoint.file_changes:  # A pass's own card names its base.
        return metadata
    if metadata.lstrip().startswith("{"):
        if metadata.strip() != "{}":
            return metadata  # no line can be added to YAML in this form
        metadata = ""
    other_metadata = _without_base_model(metadata)
    if other_metadata != metadata and not (checkpoint.is_quantized or checkpoint.original.is_quantized):
        return metadata
    hub_ids = [inventory.source.hub_id for inventory in checkpoint.sources if inventory.source.hub_id]
    lines = ["base_model:", *(f"- {jsonfile.quote(_harmless(hub_id))}" for hub_id in dict.fromkeys(hub_ids))]
    if checkpoint.is_quantized:
        lines.append("base_model_relation: quantized")
    return other_metadata + "\n".join(lines) + "\n"


def _entries(metadata: str) -> list[str]:
    """The lines of each key. Parsing and writing the YAML again would lose its comments and layout."""
    return _TOP_LEVEL_KEY.split(metadata)


def _without_base_model(metadata: str) -> str:
    """The metadata without those keys, but with the comments among their lines."""
    entries = _entries(metadata)
    return "".join(re.sub(r"(?m)^(?!#).*\n", "", each) if _BASE_MODEL_KEY.match(each) else each for each in entries)


def _harmless(text: str) -> str:
    """Replace every character that Markdown, HTML or YAML would act on."""
    return re.sub(r"[^\w./@+-]", "_", text)


def _names(items: list[dict[str, str]]) -> str:
    return ", ".join(f"`{_harmless(item['name'])}`" for item in items)


def _section(checkpoint: Checkpoint) -> str:
    parent = checkpoint.base.manifest
    builds = manifest.history(parent) if parent else []
    sources = [{"name": inventory.source.name} for inventory in checkpoint.sources]
    builds.append({"sources": sources, "passes": [{"name": step.name} for step in checkpoint.steps]})
    lines = [_BEGIN, "## Checkpoint surgery", "", f"Written by ckpt-surgeon {VERSION}:", ""]
    for number, build in enumerate(builds, 1):
        lines.append(f"{number}. From {_names(build['sources'])}: {_names(build['passes']) or 'a copy'}.")
    schemes: dict[str, set[str]] = {}
    for module in checkpoint.modules.values():
        if module.scheme.quantized:
            schemes.setdefault(module.place.title, set()).add(module.label)
    if schemes:
        lines += ["", "| Quantized role | Scheme |", "|---|---|"]
        lines += [f"| {role} | {', '.join(sorted(labels))} |" for role, labels in sorted(schemes.items())]
    if checkpoint.patched_layout:
        lines += ["", "This layout needs a patched vLLM. Stock engines cannot run it."]
    return "\n".join([*lines, "", "`provenance.json` has every parameter and the hash of every file.", _END])

"""The model card: `base_model` metadata and one section are ours, and the rest stays as it is."""

import re

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.storage import jsonfile, manifest
from ckpt_surgeon.version import VERSION

NAME = "README.md"
_BEGIN, _END = "<!-- ckpt-surgeon -->", "<!-- /ckpt-surgeon -->"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def updated(checkpoint: Checkpoint) -> bytes:
    file = checkpoint.base.source.files.get(NAME)
    text = jsonfile.content(file).decode("utf-8-sig", "surrogateescape") if file else ""
    front = _FRONT_MATTER.match(text)
    metadata, body = (front[1], text[front.end() :]) if front else ("", text)
    before, _, rest = body.partition(_BEGIN)
    if _END in rest:
        body = before + _section(checkpoint) + rest.partition(_END)[2]
    else:
        body += ("\n" if body.endswith("\n") or not body else "\n\n") + _section(checkpoint) + "\n"
    return f"---\n{_with_base_model(metadata, checkpoint)}---\n{body}".encode(errors="surrogateescape")


def _with_base_model(metadata: str, checkpoint: Checkpoint) -> str:
    """An entry that is there stays true, since surgery leaves the model the same model."""
    if re.search(r"^[\"']?base_model[\"']?\s*:", metadata, re.MULTILINE):
        return metadata
    sources = [inventory.source for inventory in checkpoint.sources]
    names = [source.hub_id for source in sources if source.hub_id] or [sources[0].name]
    entries = "".join(f"- {jsonfile.quote(_tame(name))}\n" for name in dict.fromkeys(names))
    return ("" if metadata.strip() == "{}" else metadata) + f"base_model:\n{entries}"


def _tame(text: str) -> str:
    """Nothing that Markdown, HTML or YAML would act on."""
    return re.sub(r"[^\w./@+-]", "_", text)


def _section(checkpoint: Checkpoint) -> str:
    parent = checkpoint.base.manifest
    sources = [{"name": inventory.source.name} for inventory in checkpoint.sources]
    builds = [
        *(manifest.history(parent) if parent else ()),
        {"sources": sources, "passes": manifest.passes(checkpoint)},
    ]
    lines = [_BEGIN, "## Checkpoint surgery", "", f"Written by ckpt-surgeon {VERSION}:", ""]
    for number, build in enumerate(builds, 1):
        passes, names = (", ".join(f"`{_tame(item['name'])}`" for item in build[key]) for key in ("passes", "sources"))
        lines.append(f"{number}. From {names}: {passes or 'a copy'}.")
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

"""An unsigned in-toto Statement with the SLSA v1 provenance predicate. See docs/manifest.md."""

import re
from hashlib import sha256
from typing import Any, NamedTuple

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.names import patterns
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.version import VERSION

FORMAT_VERSION = 1
BUILDER = "urn:ckpt-surgeon"
Manifest = dict[str, Any]


class Digest(NamedTuple):
    sha256: str
    size: int


def digest_of(data: bytes) -> Digest:
    return Digest(sha256(data).hexdigest(), len(data))


def build(checkpoint: Checkpoint, accounts: dict[str, Any], files: dict[str, Digest]) -> bytes:
    parent = checkpoint.base.manifest
    subjects = [
        {"name": name, "digest": {"sha256": digest.sha256}, "annotations": {"size": digest.size}}
        for name, digest in sorted(files.items())
    ]
    definition = {
        "buildType": f"{BUILDER}:build",
        "externalParameters": {"passes": passes(checkpoint)},
        "internalParameters": {
            "format_version": FORMAT_VERSION,
            **accounts,
            "history": history(parent) if parent else [],
        },
        "resolvedDependencies": [_describe(inventory) for inventory in checkpoint.sources],
    }
    return jsonfile.dump(
        {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": subjects,
            "predicateType": "https://slsa.dev/provenance/v1",
            "predicate": {
                "buildDefinition": definition,
                "runDetails": {"builder": {"id": BUILDER, "version": {"ckpt-surgeon": VERSION}}},
            },
        }
    )


def passes(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    return [{"name": s.name, "parameters": s.parameters, "modules": patterns(s.modules)} for s in checkpoint.steps]


def _describe(inventory: Inventory) -> dict[str, Any]:
    source = inventory.source
    headers = "".join(shard.header_sha256 for _, shard in sorted(inventory.shards.items()))
    digest = {"safetensorsHeadersSha256": sha256(headers.encode()).hexdigest()}
    if source.hub_id and source.commit:
        uri = f"pkg:huggingface/{source.hub_id}@{source.commit}"
        return {"name": source.name, "uri": uri, "digest": {"gitCommit": source.commit} | digest}
    return {"name": source.name, "digest": digest}


def read(file: File) -> Manifest:
    """A manifest that the accessors below can trust."""
    manifest = jsonfile.parse_settings(jsonfile.content(file))
    try:
        if manifest["predicate"]["runDetails"]["builder"]["id"] != BUILDER:
            raise KeyError
        version = manifest["predicate"]["buildDefinition"]["internalParameters"]["format_version"]
        if version != FORMAT_VERSION:
            raise Unreadable(f"has format version {str(version)[:20]}; upgrade ckpt-surgeon to read it")
        listed = subjects(manifest)
        valid = len(listed) == len(manifest["subject"]) > 0 and all(
            re.fullmatch("[0-9a-f]{64}", digest.sha256) and type(digest.size) is int and _stays_inside(name)
            for name, digest in listed.items()
        )
        named = [item for build in history(manifest) for item in (*build["passes"], *build["sources"])]
        if not valid or not all(isinstance(item["name"], str) for item in named):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Unreadable("is damaged, or was not written by ckpt-surgeon") from None
    return manifest


def _stays_inside(name: str) -> bool:
    return "\0" not in name and all(piece not in ("", ".", "..") for piece in name.split("/"))


def subjects(manifest: Manifest) -> dict[str, Digest]:
    return {s["name"]: Digest(s["digest"]["sha256"], s["annotations"]["size"]) for s in manifest["subject"]}


def holds_original_files(manifest: Manifest) -> bool:
    """Whether the folder was the user's before a head was added to it, so that it may be their only copy."""
    return bool(history(manifest)[-1].get("holds_original_files"))


def history(manifest: Manifest) -> list[dict[str, Any]]:
    """Every build that led to this checkpoint, oldest first."""
    definition = manifest["predicate"]["buildDefinition"]
    internal = dict(definition["internalParameters"])
    earlier = internal.pop("history")
    last = {
        "version": manifest["predicate"]["runDetails"]["builder"]["version"]["ckpt-surgeon"],
        "sources": definition["resolvedDependencies"],
        "passes": definition["externalParameters"]["passes"],
    }
    return [*earlier, last | internal]

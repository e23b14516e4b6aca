"""An unsigned in-toto Statement with the SLSA v1 provenance predicate. See docs/safety.md."""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, defstruct

from ckpt_surgeon.checkpoint import Checkpoint, DonorSteps, Step
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.names import patterns
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.storage import jsonfile, privacy
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.version import VERSION

FORMAT_VERSION = 1
BUILDER = "urn:ckpt-surgeon"
Manifest = dict[str, Any]


# What `read` requires of a manifest. Further keys are allowed everywhere.


def _object(**fields: object) -> Any:
    return defstruct("Object", fields.items())


class _Named(Struct):
    """A pass or a source."""

    name: str


class _EarlierBuild(Struct):
    sources: list[_Named]
    passes: list[_Named]


class _Digests(Struct):
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class _Annotations(Struct):
    size: Annotated[int, Meta(ge=0)]


class _Subject(Struct):
    name: str
    digest: _Digests
    annotations: _Annotations

    def __post_init__(self) -> None:
        if "\0" in self.name or any(piece in ("", ".", "..") for piece in self.name.split("/")):
            raise ValueError("Expected the name of a file inside the folder")


class _Version(Struct, rename="kebab"):
    ckpt_surgeon: str


_STATEMENT = _object(
    subject=Annotated[list[_Subject], Meta(min_length=1)],
    predicate=_object(
        buildDefinition=_object(
            externalParameters=_object(passes=list[_Named]),
            internalParameters=_object(format_version=int, history=list[_EarlierBuild]),
            resolvedDependencies=list[_Named],
        ),
        runDetails=_object(builder=_object(id=str, version=_Version)),
    ),
)


class Digest(NamedTuple):
    sha256: str
    size: int


def digest_of(data: bytes) -> Digest:
    return Digest(sha256(data).hexdigest(), len(data))


def build(checkpoint: Checkpoint, accounts: dict[str, Any], files: dict[str, Digest]) -> bytes:
    internal = accounts | {"history": history(checkpoint.base.manifest)}
    if donor_builds := donor_history(checkpoint):
        internal["donor_history"] = donor_builds
    # A file's name can tell a client, a host or a time. Earlier versions recorded every name.
    for entry in (internal, *internal["history"], *donor_builds):
        if isinstance(entry, dict) and isinstance(left := entry.get("files_left_behind"), dict):
            entry["files_left_behind"] = {privacy.public_name(name): reason for name, reason in left.items()}
    return _statement(files, passes(checkpoint), internal, [_describe(inventory) for inventory in checkpoint.sources])


def sealed(earlier: Manifest, name: str, edits: dict[str, list[str]], files: dict[str, Digest]) -> bytes:
    """The manifest of a folder whose user edited it. The earlier one becomes its history."""
    internal = {
        "sealed_files": sorted({*sealed_files(earlier), *edits["changed"], *edits["added"]} & files.keys()),
        "holds_original_files": holds_original_files(earlier),
        "history": history(earlier),
    }
    return _statement(files, [{"name": "seal", "parameters": edits, "modules": {}}], internal, [{"name": name}])


def sealed_files(manifest: Manifest) -> list[str]:
    """The files that the user has edited or added since the build, and then sealed."""
    names = history(manifest)[-1].get("sealed_files")
    return [name for name in subjects(manifest) if name in names] if isinstance(names, list) else []


def _statement(files: dict[str, Digest], passes: object, internal: dict[str, Any], sources: object) -> bytes:
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": name, "digest": {"sha256": digest.sha256}, "annotations": {"size": digest.size}}
            for name, digest in sorted(files.items())
        ],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": f"{BUILDER}:build",
                "externalParameters": {"passes": passes},
                "internalParameters": {"format_version": FORMAT_VERSION, **internal},
                "resolvedDependencies": sources,
            },
            "runDetails": {"builder": {"id": BUILDER, "version": {"ckpt-surgeon": VERSION}}},
        },
    }
    return jsonfile.dump(statement)


def passes(checkpoint: Checkpoint | DonorSteps) -> list[dict[str, Any]]:
    return [
        {"name": name, "parameters": privacy.public_settings(parameters)[0], "modules": patterns(modules)}
        for name, parameters, modules in checkpoint.steps
    ]


def donor_history(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The builds behind the sources other than the base, and the passes that ran on them without a save.

    The list is flat, so that a long chain of donors cannot nest past the limit for JSON files.
    """
    builds: list[dict[str, Any]] = []
    for inventory in checkpoint.sources[1:]:
        for earlier in history(inventory.manifest):
            own = {"donor": inventory.source.name} | earlier
            inherited = own.pop("donor_history", None)
            builds += [*inherited, own] if isinstance(inherited, list) else [own]
    for donor in checkpoint.donor_steps:
        sources = [_describe(inventory) for inventory in donor.sources]
        builds.append({"donor": sources[0]["name"], "version": VERSION, "sources": sources, "passes": passes(donor)})
    # Two donors may share earlier builds.
    return list({jsonfile.dump(entry): entry for entry in builds}.values())


def _describe(inventory: Inventory) -> dict[str, Any]:
    source = inventory.source
    headers = "".join(shard.header_sha256 for _, shard in sorted(inventory.shards.items()))
    digest = {"safetensorsHeadersSha256": sha256(headers.encode()).hexdigest()}
    if source.hub_id and source.commit:
        uri = f"pkg:huggingface/{source.hub_id}@{source.commit}"
        return {"name": source.name, "uri": uri, "digest": {"gitCommit": source.commit} | digest}
    return {"name": source.name, "digest": digest}


def read(file: File) -> Manifest:
    """Parse and validate a manifest, so that the functions below can rely on its structure."""
    manifest = jsonfile.parse_settings(jsonfile.content(file))
    # These two come first, since another tool's or a later version's manifest may have any structure.
    if _look_up(manifest, "predicate", "runDetails", "builder", "id") != BUILDER:
        raise Unreadable("is damaged, or was not written by ckpt-surgeon")
    version = _look_up(manifest, "predicate", "buildDefinition", "internalParameters", "format_version")
    if version not in (None, FORMAT_VERSION):
        raise Unreadable(f"has format version {str(version)[:20]}; upgrade ckpt-surgeon to read it")
    try:
        msgspec.convert(manifest, _STATEMENT)
    except msgspec.ValidationError as error:
        # In our messages, backticks mark parameters.
        raise Unreadable(f"is damaged ({str(error).replace('`', '')})") from None
    if len(subjects(manifest)) < len(manifest["subject"]):
        raise Unreadable("is damaged (Expected each file to be listed once)")
    return manifest


def _look_up(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def subjects(manifest: Manifest | None) -> dict[str, Digest]:
    """The files that the manifest lists, with their digests."""
    listed = manifest["subject"] if manifest else ()
    return {entry["name"]: Digest(entry["digest"]["sha256"], entry["annotations"]["size"]) for entry in listed}


def holds_original_files(manifest: Manifest) -> bool:
    """Whether the folder was the user's before a head was added to it, so that it may be their only copy."""
    return bool(history(manifest)[-1].get("holds_original_files"))


def history(manifest: Manifest | None) -> list[dict[str, Any]]:
    """Every build that led to this checkpoint, oldest first."""
    if not manifest:
        return []
    definition = manifest["predicate"]["buildDefinition"]
    internal = dict(definition["internalParameters"])
    earlier = internal.pop("history")
    last = {
        "version": manifest["predicate"]["runDetails"]["builder"]["version"]["ckpt-surgeon"],
        "sources": definition["resolvedDependencies"],
        "passes": definition["externalParameters"]["passes"],
    }
    return [*earlier, last | {key: value for key, value in internal.items() if key not in last}]


def calibrations(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The recorded settings of every calibration and tuning that led to the checkpoint, its donors' included."""
    builds = [build for each in checkpoint.sources for build in history(each.manifest)]
    builds += donor_history(checkpoint)
    builds += [donor for build in builds for donor in _objects(build.get("donor_history"))]
    return parameters_of("calibrate", builds) + parameters_of("tune", builds)


def passes_named(name: str, builds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [step for build in builds for step in _objects(build.get("passes")) if step.get("name") == name]


def parameters_of(name: str, builds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The recorded parameters of each pass of this name."""
    return _objects([step.get("parameters") for step in passes_named(name, builds)])


def keys_set_on_purpose(earlier: Manifest | None, steps: Iterable[Step] = ()) -> set[str]:
    """The keys that `set_config` gave a private value, in these steps or before. A manifest has null for that."""
    recorded = [each.get("values") for each in parameters_of("set_config", history(earlier))]
    given = [step.parameters.get("values") for step in steps if step.name == "set_config"]
    keys = {key for values in _objects([*recorded, *given]) for key in privacy.public_settings(values)[1]}
    return keys | set(re.findall(r'([^".]+)": null', jsonfile.dump(recorded).decode()))


def _objects(value: object) -> list[dict[str, Any]]:
    """The dictionaries in what should be a list of them. A manifest's history is not validated."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

"""The parts of a manifest that this package reads. Other keys are allowed, and are passed on as they are."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ckpt_surgeon.storage.jsonfile import Unreadable


class Record(Struct, rename="camel"):
    """In-toto and SLSA spell their keys in camel case."""


class Named(Record):
    """A pass or a source."""

    name: str


class Sha256(Record):
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Annotations(Record):
    size: Annotated[int, Meta(ge=0)]


class Subject(Record):
    name: str
    digest: Sha256
    annotations: Annotations

    def __post_init__(self) -> None:
        if "\0" in self.name or any(piece in ("", ".", "..") for piece in self.name.split("/")):
            raise ValueError("Expected the name of a file inside the folder")


class EarlierBuild(Record):
    sources: list[Named]
    passes: list[Named]


class ExternalParameters(Record):
    passes: list[Named]


class InternalParameters(Struct):
    format_version: int
    history: list[EarlierBuild]


class BuildDefinition(Record):
    external_parameters: ExternalParameters
    internal_parameters: InternalParameters
    resolved_dependencies: list[Named]


class BuilderVersion(Record):
    ckpt_surgeon: str = msgspec.field(name="ckpt-surgeon")


class Builder(Record):
    id: str
    version: BuilderVersion


class RunDetails(Record):
    builder: Builder


class Predicate(Record):
    build_definition: BuildDefinition
    run_details: RunDetails


class Statement(Record):
    subject: Annotated[list[Subject], Meta(min_length=1)]
    predicate: Predicate

    def __post_init__(self) -> None:
        if len({subject.name for subject in self.subject}) < len(self.subject):
            raise ValueError("Expected each file to be listed once")


def validate(manifest: dict[str, Any]) -> None:
    try:
        msgspec.convert(manifest, Statement)
    except msgspec.ValidationError as error:
        # In our messages, backticks mark parameters.
        raise Unreadable(f"is damaged ({str(error).replace('`', '')})") from None

"""Options that several commands share, so that the same thing has the same name everywhere."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click
from click.shell_completion import CompletionItem

from ckpt_surgeon import limits
from ckpt_surgeon.cli.console import json_option
from ckpt_surgeon.core.target import GPU_NAMES, MOST_RANKS, Target
from ckpt_surgeon.storage.paths import expand_home

if TYPE_CHECKING:
    from ckpt_surgeon.checkpoint import Checkpoint

F = TypeVar("F", bound=Callable[..., Any])


class _Source(click.ParamType):  # type: ignore[type-arg]
    """Text, since it may be a Hub id; completed as a path."""

    name = "src"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return expand_home(value)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


class UserPath(click.Path):
    """A path in which `~` is expanded, since a shell leaves --output=~/out alone."""

    def convert(self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_home(value), param, ctx)


SRC = _Source()
PATH = UserPath(path_type=Path, readable=False)
FILE = UserPath(dir_okay=False, path_type=Path)

jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, limits.JOBS),
    metavar="N",
    help="Threads or processes to use. [default: the cores plus 4]",
)
different_model_option = click.option(
    "--allow-different-model", is_flag=True, help="Go on although the sources' weights seem unrelated."
)


def _checked(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    """Refuses a wrong GPU or engine before any source is opened."""
    Target().updated(**{str(param.name): text})  # type: ignore[arg-type]
    return text


def _with_options(command: F, options: Sequence[Callable[[F], F]]) -> F:
    """--help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def target_options(command: F) -> F:
    """The command gets `tp`, `gpu` and `engine`."""
    options = [
        click.option(
            "--tp",
            type=click.IntRange(1, MOST_RANKS),
            metavar="N",
            help="The degree of tensor parallelism. [default: 1]",
        ),
        click.option(
            "--gpu",
            metavar="NAME",
            callback=_checked,
            shell_complete=lambda ctx, param, start: [gpu for gpu in GPU_NAMES if gpu.startswith(start)],
            help="The GPU to serve on, such as spark, rtx4090, h100 or hopper. [default: any]",
        ),
        click.option(
            "--engine",
            metavar="NAME[@VERSION]",
            callback=_checked,
            help="vllm or sglang, as in vllm@0.31. [default: vllm]",
        ),
    ]
    return _with_options(command, options)


def memory_options(command: F) -> F:
    """The command gets `context`, `streams`, `drafts` and `allowance`."""
    options = [
        click.option(
            "--context", type=int, metavar="N", help="Count the cache for N tokens. [default: the model's longest]"
        ),
        click.option("--streams", type=int, metavar="N", help="Count it for N requests at a time. [default: 1]"),
        click.option("--drafts", type=int, metavar="K", help="Drafts in a step. [default: 2 with an MTP head]"),
        click.option("--allowance", metavar="BYTES", help="Memory for the engine itself, on each GPU. [default: 4GB]"),
    ]
    return _with_options(command, options)


def text_option(flag: str, purpose: str, required: bool = False) -> Callable[[F], F]:
    """The command gets a tuple of paths and Hub dataset ids, or None."""
    return click.option(
        flag,
        type=SRC,
        multiple=True,
        required=required,
        callback=lambda ctx, param, texts: texts or None,
        metavar="TEXT",
        help=f"{purpose} A file (plain, JSON, JSON Lines, CSV, Parquet), a folder or a Hub dataset. Repeatable.",
    )


def calibration_options(purpose: str, tokens: str = "4,096 to 262,144, by the model's shapes") -> Callable[[F], F]:
    """The command gets `calibration`, `calibration_tokens` and `device`."""
    options = [
        text_option("--calibration", purpose),
        click.option(
            "--calibration-tokens",
            type=click.IntRange(2),
            metavar="N",
            help=f"How many tokens of it to use. [default: {tokens}]",
        ),
        click.option("--device", default="auto", show_default=True, metavar="DEVICE", help="cpu, cuda or cuda:N."),
    ]
    return lambda command: _with_options(command, options)


tune_option = click.option("--tune", is_flag=True, help="Also train the scales towards the source, as 'tune' does.")


class Writing(NamedTuple):
    output: Path | None
    dry_run: bool
    force: bool
    link: bool
    jobs: int | None
    as_json: bool
    tp: int | None
    gpu: str | None
    engine: str | None

    @classmethod
    def popped_from(cls, options: dict[str, Any]) -> Writing:
        """Leaves the command's own options in the dictionary."""
        return cls(**{key: options.pop(key) for key in cls._fields})

    def with_target(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the target that the options name."""
        return checkpoint.for_target(self.tp, self.gpu, self.engine)


def writing_options(output_help: str = "The folder to write.", required: bool = False) -> Callable[[F], F]:
    """The command gets these as keywords, which fit `Writing`."""
    options = [
        click.option("-o", "--output", type=PATH, metavar="OUT", required=required, help=output_help),
        click.option("--dry-run", is_flag=True, help="Show the plan, and write no checkpoint."),
        click.option(
            "--force", is_flag=True, help="Replace an earlier output of ckpt-surgeon, once the new one is complete."
        ),
        click.option(
            "--link", is_flag=True, help="Hard-link unchanged shards. An edit in place then changes both folders."
        ),
        target_options,
        jobs_option,
        json_option,
    ]
    return lambda command: _with_options(command, options)

"""Options that several commands share, so that the same thing has the same name everywhere."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.shell_completion import CompletionItem

from ckpt_surgeon import limits
from ckpt_surgeon.cli.help import Decorator, options_of, other_option
from ckpt_surgeon.core.target import GPU_NAMES, MOST_RANKS, Target
from ckpt_surgeon.storage.paths import expand_home

if TYPE_CHECKING:
    from ckpt_surgeon.checkpoint import Checkpoint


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

_machine_option = options_of("The machine that will serve it")
_load_option = options_of("What the server must hold")
calibration_option = options_of("Running the model on a text")
_writing_option = options_of("Writing")

json_option = other_option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
verbose_option = other_option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda ctx, param, value: ctx.meta.update(verbose=value),
    help="Show all details.",
)
jobs_option = other_option(
    "-j",
    "--jobs",
    type=click.IntRange(1, limits.JOBS),
    metavar="N",
    help="Threads or processes to use. [default: the cores plus 4]",
)
different_model_option = other_option(
    "--allow-different-model", is_flag=True, help="Go on although the sources' weights seem unrelated."
)


def _checked(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    """Refuses a wrong GPU or engine before any source is opened."""
    Target().updated(**{str(param.name): text})  # type: ignore[arg-type]
    return text


def _with_options(command: Callable[..., Any], options: Sequence[Decorator]) -> Callable[..., Any]:
    """--help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets `tp`, `gpu` and `engine`."""
    options = [
        _machine_option(
            "--tp",
            type=click.IntRange(1, MOST_RANKS),
            metavar="N",
            help="The number of GPUs, as in tensor parallelism. [default: 1]",
        ),
        _machine_option(
            "--gpu",
            metavar="NAME",
            callback=_checked,
            shell_complete=lambda ctx, param, start: [gpu for gpu in GPU_NAMES if gpu.startswith(start)],
            help="The GPU to serve on, such as spark, rtx4090, h100 or hopper. [default: any]",
        ),
        _machine_option(
            "--engine",
            metavar="NAME[@VERSION]",
            callback=_checked,
            help="The engine: vllm or sglang, or one release such as vllm@0.31. [default: vllm]",
        ),
    ]
    return _with_options(command, options)


def memory_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets `context`, `streams`, `drafts` and `allowance`."""
    options = [
        _load_option("--context", type=int, metavar="N", help="The longest request, in tokens."),
        _load_option("--streams", type=int, metavar="N", help="The number of such requests at a time. [default: 1]"),
        _load_option(
            "--drafts",
            type=int,
            metavar="K",
            help="The tokens that the MTP head drafts in a step. [default: 2 with an MTP head]",
        ),
        _load_option(
            "--allowance",
            metavar="BYTES",
            help="Memory for the engine itself, on each GPU. [default: 4GB, and more for images or a large GPU]",
        ),
    ]
    return _with_options(command, options)


def text_option(
    flag: str, purpose: str, required: bool = False, option: Callable[..., Decorator] = click.option
) -> Decorator:
    """The command gets a tuple of paths and Hub dataset ids, or None."""
    return option(
        flag,
        type=SRC,
        multiple=True,
        required=required,
        callback=lambda ctx, param, texts: texts or None,
        metavar="TEXT",
        help=f"{purpose} TEXT is a file, a folder or a Hub dataset, and the option can be repeated.",
    )


def calibration_options(purpose: str, tokens: str = "4,096 to 262,144, by the model's shapes") -> Decorator:
    """The command gets `calibration`, `calibration_tokens` and `device`."""
    options = [
        text_option("--calibration", purpose, option=calibration_option),
        calibration_option(
            "--calibration-tokens",
            type=click.IntRange(2),
            metavar="N",
            help=f"How many tokens of it to use. [default: {tokens}]",
        ),
        calibration_option(
            "--device",
            default="auto",
            show_default=True,
            metavar="DEVICE",
            help="Where the model runs: cpu, cuda or cuda:N.",
        ),
    ]
    return lambda command: _with_options(command, options)


tune_option = calibration_option(
    "--tune", is_flag=True, help="Also run 'tune' on the result, which takes longer and is more exact."
)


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


def writing_options(output_help: str = "The folder to write.", required: bool = False) -> Decorator:
    """The command gets these as keywords, which fit `Writing`."""
    options = [
        click.option("-o", "--output", type=PATH, metavar="OUT", required=required, help=output_help),
        click.option("--dry-run", is_flag=True, help="Show the plan, and write no checkpoint."),
        _writing_option(
            "--force", is_flag=True, help="Replace an earlier output of ckpt-surgeon, once the new one is complete."
        ),
        _writing_option(
            "--link", is_flag=True, help="Hard-link unchanged shards. Editing such a file later changes both folders."
        ),
        target_options,
        jobs_option,
        verbose_option,
        json_option,
    ]
    return lambda command: _with_options(command, options)

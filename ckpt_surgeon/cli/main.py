"""The entry point. Command modules import the library only when they run, which keeps --help instant."""

import gc
import os
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import NoReturn

import click

from ckpt_surgeon.cli.console import (
    flush_streams,
    handlers_restored,
    ignore_bar_settings,
    ignore_signals,
    note,
    prepare_streams,
    print_to_stderr,
    say_json,
    stop_on_sigterm,
    use_flags_of,
    with_flags,
)
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.storage.hub import invalid_setting
from ckpt_surgeon.version import VERSION

JOBS = {
    "Make a model smaller or faster": ("hybrid", "fit", "quantize", "tune", "add-mtp", "trim-drafter", "run"),
    "Make a fine-tune or a faulty model servable": ("check", "repair", "merge-lora", "audit-sigma"),
    "Look and measure": ("inspect", "diff", "eval", "bench"),
    "Publish": ("seal", "verify"),
}
COMMANDS = tuple(name for names in JOBS.values() for name in names)
# The file of each command that has none of its own name.
_FILES = {
    **dict.fromkeys(("hybrid", "quantize", "tune", "add_mtp", "merge_lora", "trim_drafter", "run"), "building"),
    **dict.fromkeys(("check", "repair"), "diagnosis"),
    **dict.fromkeys(("seal", "verify"), "publishing"),
    "diff": "inspect",
}


def _command(name: str) -> click.Command:
    name = name.replace("-", "_")
    command: click.Command = getattr(import_module(f"ckpt_surgeon.cli.{_FILES.get(name, name)}"), f"{name}_command")
    return command


def _refuse_repeats(context: click.Context, args: list[str]) -> None:
    """Refuse two values for an option that takes one. click would use the last, and drop the other in silence."""
    _, _, given = context.command.make_parser(context).parse_args(list(args))
    for option in given:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and given.count(option) > 1:
            context.fail(f"{' / '.join(option.opts)} is given more than once, and takes one value.")


class Commands(click.Group):
    """Imports the module of a command only when that command is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for job, names in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), _command(name).short_help or "") for name in names])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command = _command(cmd_name)
            use_flags_of(command)
            return command
        if ctx.resilient_parsing:
            return None
        ctx.fail(f"No such command '{cmd_name}'.{suggestion(cmd_name, COMMANDS)}")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="ckpt-surgeon")
def cli() -> None:
    """Make LLM checkpoints smaller, faster and servable, without changing the files that you have.

    A checkpoint, called SRC in each command's help, is a folder, a .safetensors file or a Hub id such as org/model.

    The exit status is 0 for success, 1 if errors or differences were found, and 2 if the command could not run.
    """


def main(args: list[str] | None = None) -> NoReturn:
    """Run a command and exit. A program that passes `args` gets its own signal handlers back afterwards."""
    with nullcontext() if args is None else handlers_restored():
        stop_on_sigterm()
        prepare_streams()
        ignore_bar_settings()
        status = _run_as_program() if args is None else _run(args)
        flush_streams()
    sys.exit(status)


def _run_as_program() -> int:
    """Python would exit with 1 after a bug, which here means "found something"."""
    try:
        return _run(sys.argv[1:])
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return 2


def _run(args: list[str]) -> int:
    """Returns the exit status, having turned every expected failure into one line."""
    # A checkpoint is a million small objects without cycles, and the collector would walk them again and again.
    gc.set_threshold(5_000_000)
    if args[:1] != ["eval"]:
        # Other commands run threads of their own, and starting BLAS's threads is a third of numpy's import.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return cli.main(args, prog_name="ckpt-surgeon", standalone_mode=False) or 0
    except SystemExit as stop:
        # click exits with 1 when its own text, such as --help, meets a closed pipe. Here 1 means "found something".
        return 2 if stop.code else 0
    except click.exceptions.NoArgsIsHelpError as error:
        print_to_stderr(error.format_message())
        return 2
    except (Exception, KeyboardInterrupt) as error:
        ignore_signals()
        message = _message_for(error, args)
        if message is None:
            raise
    note(f"error: {message}")
    if "--json" in args:
        with suppress(SurgeonError):  # standard output itself may be what failed
            say_json({"error": with_flags(message)})
    return 2


def _message_for(error: BaseException, args: list[str]) -> str | None:
    """The one line for an error. None for an error that is a bug, and so deserves its traceback."""
    if isinstance(error, click.UsageError):
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        return error.format_message() + hint
    if isinstance(error, click.Abort | KeyboardInterrupt):
        options = _command(args[0]).params if args and args[0] in COMMANDS else []
        builds = any(option.name == "dry_run" for option in options) and "--dry-run" not in args
        return "Interrupted." + (" A build resumes from what it has finished if it is run again." if builds else "")
    if isinstance(error, SurgeonError | click.ClickException):
        return str(error)
    if isinstance(error, OSError):
        reason = error.strerror or error
        return f"{error.filename}: {reason}." if error.filename else f"{reason}."
    if isinstance(error, MemoryError):
        return "Out of memory."
    if isinstance(error, ValueError):
        # Every command that imports transformers or huggingface_hub can end here.
        return invalid_setting()
    return None

"""The entry point. Command modules import the library only when they run, which keeps --help instant."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from ckpt_surgeon.cli.console import note, say_json
from ckpt_surgeon.cli.flags import use_flags_of, with_flags
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.version import VERSION

COMMANDS = (
    "hybrid",
    "add-mtp",
    "audit-sigma",
    "quantize",
    "run",
    "inspect",
    "check",
    "repair",
    "diff",
    "verify",
    "eval",
    "bench",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = import_module(f"ckpt_surgeon.cli.{cmd_name.replace('-', '_')}").command
            use_flags_of(command)
            return command
        if ctx.resilient_parsing:
            return None
        ctx.fail(f"No such command '{cmd_name}'.{suggestion(cmd_name, COMMANDS)}")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="ckpt-surgeon")
def cli() -> None:
    """Surgery on LLM checkpoints, at the speed of a copy and without harming an input.

    SRC is a folder, a .safetensors file or a Hub id (org/model[@revision]).

    Exit status: 0 done or nothing found, 1 found something, 2 refused or could not run.
    """


def main(args: list[str] | None = None) -> NoReturn:
    """Run a command, and turn every expected failure into one line."""
    args = sys.argv[1:] if args is None else args
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A checkpoint is a million small objects without cycles, and the collector would walk them again and again.
    gc.set_threshold(5_000_000)
    if args[:1] != ["eval"]:
        # No matrix is ever multiplied, and starting BLAS's threads is a third of numpy's import.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        sys.exit(cli.main(args, prog_name="ckpt-surgeon", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        message = error.format_message() + (f" See '{error.ctx.command_path} --help'." if error.ctx else "")
    except click.Abort:
        message = "Interrupted. A build resumes from its finished shards if it is run again."
    except (SurgeonError, click.ClickException) as error:
        message = str(error)
    except OSError as error:
        message = f"{os.fsdecode(error.filename)}: {error.strerror}." if error.filename else f"{error}."
    except MemoryError:
        message = "Out of memory."
    note(f"error: {message}")
    if "--json" in args:
        say_json({"error": with_flags(message)})
    sys.exit(2)

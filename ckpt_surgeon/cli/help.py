"""The layout of a command's --help: the options that most people need first, and the others in named groups."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

from ckpt_surgeon.core.names import grouped

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_FIRST, _OTHERS = "Options", "Other options"


class Option(click.Option):
    def __init__(self, *flags: Any, group: str, **settings: Any) -> None:
        super().__init__(*flags, **settings)
        self.group = group


class Command(click.Command):
    def __init__(self, *arguments: Any, first: Sequence[str] = (), **settings: Any) -> None:
        """An option without a group is listed first. So are those whose flags are in `first`, whatever their group."""
        super().__init__(*arguments, **settings)
        self._first = first

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        by_title = grouped(options, self._title)
        for title in sorted(by_title, key=lambda title: (title != _FIRST, title == _OTHERS)):
            with formatter.section(title):
                formatter.write_dl([_row(option, ctx) for option in by_title[title]])

    def _title(self, option: click.Option) -> str:
        if isinstance(option, Option) and option.opts[-1] not in self._first:
            return option.group
        return _OTHERS if "--help" in option.opts else _FIRST


def _row(option: click.Option, ctx: click.Context) -> tuple[str, str]:
    """As click's, without the bounds of numbers. Its error names them."""
    record, extra = option.get_help_record(ctx), option.get_help_extra(ctx)
    assert record
    if "default" in extra:
        return record[0], f"{option.help} [default: {extra['default']}]"
    return record[0], f"{option.help} [required]" if option.required else str(option.help)


def options_of(group: str) -> Callable[..., Decorator]:
    """A `click.option` for the options of a group."""
    return partial(click.option, cls=Option, group=group)


command = partial(click.command, cls=Command)
other_option = options_of(_OTHERS)

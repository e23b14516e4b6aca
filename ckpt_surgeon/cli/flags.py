"""The library names parameters in backticks, as Python and recipes spell them. A command shows its flags instead."""

import re

import click

_PARAMETER = re.compile(r"`(\w+)(?:=([\w.@-]+))?`")
_flags: dict[str, str] = {}


def use_flags_of(command: click.Command) -> None:
    """Kept outside click's context, since an error is printed after that has closed."""
    _flags.clear()
    for option in command.params:
        if isinstance(option, click.Option) and option.name:
            _flags[option.name] = option.opts[0]


def with_flags(text: str) -> str:
    """Turns `mtp=none` into --mtp none. A parameter that the running command has no flag for stays as it is."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _flags:
            return match[0]
        return f"{_flags[name]} {value}" if value else _flags[name]

    return _PARAMETER.sub(as_flag, text)

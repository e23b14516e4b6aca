"""What holds for every command."""

import click
import pytest

from ckpt_surgeon.cli import console
from ckpt_surgeon.cli.main import COMMANDS, _command


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_value(cli, name):
    options = [each for each in _command(name).params if isinstance(each, click.Option)]
    for option in (each for each in options if not (each.multiple or each.is_flag)):
        error = cli(name, option.opts[0], "1", option.opts[-1], "2").error
        assert option.opts[0] in error and "more than once" in error


def test_an_existing_output_is_refused_before_the_plan(cli, made, tmp_path):
    (tmp_path / "notes").touch()
    result = cli("hybrid", "--int4", made("auto-round"), "-o", tmp_path)
    assert "exists" in result.error and not result.out and len(result.err.splitlines()) == 1


@pytest.mark.parametrize(("name", "resumes"), [("eval", False), ("hybrid", True)])
def test_only_an_interrupted_build_speaks_of_resuming(cli, monkeypatch, name, resumes):
    def interrupted(**options):
        raise KeyboardInterrupt

    monkeypatch.setattr(_command(name), "callback", interrupted)
    assert ("resumes" in cli(name, *([] if resumes else ["model"])).error) == resumes


def test_a_pipe_gets_progress_in_lines(capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_TO_FIRST_LINE", 0)
    with console.share_done("eval") as advance, console.libraries_hushed():
        advance(0.25)
        advance(0.25)
    assert capsys.readouterr() == ("", "eval: 25% done, about 0 s left.\n")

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


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_a_few_options_first_and_explains_all(cli, name):
    text = cli(name, "--help", status=0).out
    first = text.partition("\nOptions:\n")[2].partition("\n\n")[0]
    assert sum(line.startswith("  -") for line in first.splitlines()) <= 8 and "<=" not in text
    assert all(each.help and each.opts[0] in text for each in _command(name).params if isinstance(each, click.Option))


def test_details_wait_for_verbose_and_the_json_keeps_them(cli, made, out):
    flags = ("hybrid", "--int4", made("auto-round"), "--fp8", made("fp8"), "-o", out, "--force")
    plain, verbose = (run.out + run.err for run in (cli(*flags, status=0), cli(*flags, "--verbose", status=0)))
    assert all(words in plain for words in ("Size ", "Speed on", "MTP head", "vllm serve"))
    for detail in ("converted", "unchanged", "On Ampere", "relative error"):
        assert detail in verbose and detail not in plain
    assert any("relative error" in note for note in cli(*flags, "--json", status=0).json["notes"])


def test_the_plan_says_what_became_of_the_mtp_head(cli, made, out, tmp_path):
    def fate(*flags):
        (line,) = [line for line in cli(*flags, status=0).out.splitlines() if line.startswith("MTP head")]
        return line.split()[2].rstrip(":,")

    dry_run = ("--dry-run", "-o", tmp_path / "other")
    assert fate("hybrid", "--int4", made("auto-round"), "--mtp", "none", "-o", out) == "removed"
    assert fate("add-mtp", "--target", out, "--source", made("fp8"), *dry_run) == "added"
    assert fate("quantize", out, "--select", "lm-head", "--scheme", "bf16", *dry_run) == "none"
    assert fate("quantize", made("bf16"), "--select", "attention", "--scheme", "int4", *dry_run) == "kept"
    assert fate("quantize", made("bf16"), "--select", "mtp", "--scheme", "int4", *dry_run) == "quantized"

"""The manual's links lead somewhere, its reference is up to date, and its commands run."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from ckpt_surgeon.cli.main import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("docs/reference/*.md")], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_commands():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ )?ckpt-surgeon (.*)$", text, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        command = cli.get_command(click.Context(cli), name)
        assert command, line
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= flags, line


def test_the_reference_is_what_the_code_gives():
    written = {page.name: page.read_text() for page in ROOT.glob("docs/reference/*")}
    assert written == runpy.run_path(ROOT / "scripts/write_reference.py")["pages"](), "Run scripts/write_reference.py."


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) <= 10_500


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What scripts/demo.sh leaves in a clone."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copy(ROOT / "README.md", folder)
    subprocess.run([sys.executable, ROOT / "scripts/synthetic.py", "demo"], cwd=folder, check=True)
    for line in re.findall(r"^.venv/bin/ckpt-surgeon ([^>\n]*)", (ROOT / "scripts/demo.sh").read_text(), re.MULTILINE):
        subprocess.run([sys.executable, "-m", "ckpt_surgeon", *shlex.split(line)], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "demo/" in page.read_text()], ids=lambda page: page.name)
def test_the_examples_on_the_demo_run_and_each_fits_one_screen(page, demo, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "clone"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    text, names = page.read_text(), {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "toml":
            Path("recipe.toml").write_text(block)
    lines = re.findall(r"^(?:\$ )?ckpt-surgeon (.*(?:demo/|recipe.toml).*)$", text, re.MULTILINE)
    assert lines
    for words in (shlex.split(line, comments=True) for line in lines):
        finds_something = words[0] in ("check", "diff", "audit-sigma") and not {"--fix", "--against"} & set(words)
        result = cli(*words, status=int(finds_something))
        assert len([line for line in (result.out + result.err).splitlines() if "% done" not in line]) <= 24, words

"""`bench`: speed and draft acceptance of a running server."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import note, progress, say, say_json, table, with_flags
from ckpt_surgeon.cli.help import command, options_of, other_option
from ckpt_surgeon.cli.options import FILE, json_option
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.units import counted

# The keys of bench.prompts.TASKS. They are repeated here so that --help need not import the library.
PROMPTS = ("prose", "code", "json")
_workload_option = options_of("The requests")
_saving_option = options_of("Saving and comparing")
CASE_HEADINGS = ["prompt", "depth", "streams"]
# Each metric's heading, and the factor that converts its values to the heading's unit.
COLUMNS = {"ttft_s": ("first token ms", 1000), "decode_tok_s": ("decode tok/s", 1), "total_tok_s": ("total tok/s", 1)}


def _list_of(item_type: Callable[..., Any]) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], list[Any]]:
    """The callback of an option that may be repeated, or hold several values with commas between them."""

    def parse(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[Any]:
        return [item_type(part.strip(), param, ctx) for text in given for part in text.split(",")]

    return parse


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else {**json.loads(text)}
    except (ValueError, TypeError):
        raise click.BadParameter("expected a JSON object, such as '{\"temperature\": 0.7}'.") from None


@command("bench", short_help="Measure the speed and draft acceptance of a running server.")
@click.argument("url")
@other_option("--model", metavar="NAME", help="The served model, if the server has several.")
@_workload_option(
    "--prompts",
    metavar="KIND,...",
    multiple=True,
    callback=_list_of(click.Choice(PROMPTS)),
    help="Any of prose, code and json.  [default: all]",
)
@click.option(
    "--concurrency",
    metavar="N,...",
    multiple=True,
    callback=_list_of(click.IntRange(1, 512)),
    help="Requests sent at the same time.  [default: 1]",
)
@click.option(
    "--depth",
    metavar="N,...",
    multiple=True,
    callback=_list_of(click.IntRange(0, 10**7)),
    help="Tokens of context before the task.  [default: 0]",
)
@_workload_option(
    "--max-tokens", metavar="N", type=click.IntRange(2), help="The most tokens in a reply.  [default: 256]"
)
@_workload_option(
    "--runs", metavar="N", type=click.IntRange(1), default=5, show_default=True, help="Runs of each case."
)
@_workload_option(
    "--warmup", metavar="N", type=click.IntRange(0), default=1, show_default=True, help="Untimed runs before those."
)
@_workload_option("--extra", metavar="JSON", callback=_json_object, help="More fields for every request.")
@other_option(
    "--api-key",
    metavar="KEY",
    envvar="VLLM_API_KEY",
    help="The server's key. It is never saved or printed. [default: $VLLM_API_KEY]",
)
@other_option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86_400),
    default=600,
    show_default=True,
    help="How long to wait for a server that sends nothing.",
)
@_saving_option("--label", help="A name for this run.  [default: the served checkpoint]")
@_saving_option("--save", "-o", type=FILE, help="Write the run to this file.")
@_saving_option(
    "--compare", "earlier", type=FILE, help="Compare with this saved run. Its workload becomes the default."
)
@_saving_option("--force", is_flag=True, help="Replace an existing saved run.")
@other_option("--dry-run", is_flag=True, help="List the cases; send and write nothing.")
@json_option
def bench_command(
    url: str,
    model: str | None,
    prompts: list[str],
    concurrency: list[int],
    depth: list[int],
    max_tokens: int | None,
    runs: int,
    warmup: int,
    extra: dict[str, Any] | None,
    api_key: str | None,
    timeout: int,
    label: str | None,
    save: Path | None,
    earlier: Path | None,
    force: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Measure time to first token, decode speed and MTP or DFlash acceptance of an OpenAI-compatible server.

    URL is the server's address, or a saved run to show or compare again.

    \b
    Examples:
      ckpt-surgeon bench http://localhost:8000 --concurrency 1,8 --depth 0,16000
      ckpt-surgeon bench http://localhost:8000 --save int4.json
      ckpt-surgeon bench http://localhost:8000 --save hybrid.json --compare int4.json
      ckpt-surgeon bench hybrid.json --compare int4.json
    """
    from ckpt_surgeon.bench.runs import Case, check_destination, compare, load_run, save_run
    from ckpt_surgeon.bench.server import Server
    from ckpt_surgeon.bench.speed import Workload, bench

    before = load_run(earlier) if earlier else None
    if save:
        if earlier and save.exists() and save.samefile(earlier):
            raise SurgeonError(f"--save would replace {earlier}, which --compare reads. Choose another name.")
        check_destination(save, force)
    if "://" not in url and (url.endswith(".json") or user_path(url).is_file()):
        if save:
            raise SurgeonError(f"{url} is already a saved run. --save needs a server's URL.")
        run = load_run(user_path(url))
    else:
        server = Server(url, api_key, timeout)
        default_cases = list(before.results) if before else [Case(kind, 0, 1) for kind in PROMPTS]
        combinations = product(
            prompts or [case.prompt for case in default_cases],
            depth or [case.depth for case in default_cases],
            concurrency or [case.concurrency for case in default_cases],
        )
        cases = [Case(*values) for values in dict.fromkeys(combinations)]
        if before:
            if before.results.keys().isdisjoint(cases):
                raise SurgeonError(
                    f"{earlier} has none of these cases. Leave out --prompts, --depth and --concurrency."
                )
            if max_tokens is None:
                max_tokens = before.max_tokens
            if extra is None:
                extra = before.extra
        workload = Workload(cases, max_tokens or 256, runs, warmup, extra or {})
        if dry_run:
            plan = {"url": server.url, "requests": workload.requests, **asdict(workload)}
            if as_json:
                say_json(plan)
            else:
                _show_plan(plan)
            return
        with progress("Measuring", workload.requests, unit="request") as advance:
            run = bench(server, workload, model, label, advance)
        run = replace(run, warnings=[with_flags(warning) for warning in run.warnings])
    report = run.report()
    warnings = list(run.warnings)
    if before:
        comparison = compare(before, run)
        comparison["warnings"] = [with_flags(warning) for warning in comparison["warnings"]]
        report["comparison"] = comparison
        warnings += comparison["warnings"]
    if save:
        save_run(run, save, force)
        note(f"Saved to {save}.")
    if as_json:
        say_json(report)
    else:
        _show(report)
    for warning in warnings:
        note(f"warning: {warning}")


def _case_cells(result: dict[str, Any]) -> list[str]:
    return [result["prompt"], f"{result['depth']:,}", str(result["concurrency"])]


def _show_plan(plan: dict[str, Any]) -> None:
    table([CASE_HEADINGS, *map(_case_cells, plan["cases"])], "<>>")
    say(f"Would send {counted(plan['requests'], 'request')} for up to {plan['max_tokens']:,} tokens to {plan['url']}.")


def _show(report: dict[str, Any]) -> None:
    results = report["results"]
    has_acceptance = any(result["acceptance"] for result in results)
    headings = [*CASE_HEADINGS, "tokens in/out", *(heading for heading, _ in COLUMNS.values())]
    if has_acceptance:
        headings += ["accepted", "tok/step"]
    rows = [headings]
    for result in results:
        row = [*_case_cells(result), f"{result['prompt_tokens']:,}/{result['completion_tokens']:,}"]
        for metric, (_, factor) in COLUMNS.items():
            cell = f"{result[metric] * factor:,.1f}"
            if (deviation := result["stdev"][metric]) is not None:
                cell += f" +-{deviation * factor:,.1f}"
            row.append(cell)
        if has_acceptance:
            acceptance = result["acceptance"] or {}
            row += [
                _number_or_dash(acceptance.get("rate"), ".1%"),
                _number_or_dash(acceptance.get("tokens_per_step"), ".2f"),
            ]
        rows.append(row)
    say(f"{report['label']} at {report['url']}")
    say()
    table(rows, "<" + ">" * (len(rows[0]) - 1))
    say()
    runs = len(results[0]["samples"]["ttft_s"])
    say(f"Mean +- standard deviation of {counted(runs, 'run')}. Decode is per stream.")
    if not has_acceptance:
        say("No draft acceptance: speculation is off, or the server has no vLLM /metrics.")
    if "comparison" in report:
        _show_comparison(report["comparison"])


def _show_comparison(comparison: dict[str, Any]) -> None:
    rows = [[*CASE_HEADINGS, "measure", "before", "now", "change", "95% interval", ""]]
    for result in comparison["results"]:
        lines = []
        for metric, (heading, factor) in COLUMNS.items():
            change = result[metric]
            means = [f"{change[side] * factor:,.1f}" for side in ("before", "after")]
            interval = "{:+.1%} to {:+.1%}".format(*change["interval"]) if change["interval"] else "-"
            lines.append([heading, *means, f"{change['change']:+.1%}", interval, change["verdict"]])
        rates = result["acceptance"].values()
        if any(rate is not None for rate in rates):
            lines.append(["accepted", *(_number_or_dash(rate, ".1%") for rate in rates), "", "", ""])
        # Only a case's first line names it.
        rows.append([*_case_cells(result), *lines[0]])
        rows += [["", "", "", *line] for line in lines[1:]]
    say()
    say(f"Against {comparison['label']} of {comparison['date']}")
    say()
    table(rows, "<>><>>>><")


def _number_or_dash(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)

"""`inspect` and `diff`, which show what checkpoints hold."""

import json
import shlex
from itertools import zip_longest
from math import isnan
from typing import TYPE_CHECKING, Any

import click

from ckpt_surgeon.cli.console import is_verbose, note, progress, say, say_json, table, with_flags
from ckpt_surgeon.cli.help import command, other_option
from ckpt_surgeon.cli.options import SRC, jobs_option, json_option, memory_options, target_options, verbose_option
from ckpt_surgeon.units import counted, quantity, size

if TYPE_CHECKING:
    from ckpt_surgeon.checkpoint import Checkpoint

_LAST_BUILDS = 5
_MODULES_SHOWN = 40  # of an adapter
_FEW_DIFFERENCES, _MANY_DIFFERENCES = 3, 30  # without and with --verbose


@command(
    "inspect",
    short_help="Show what checkpoints hold, whether they fit a GPU, and how fast they run.",
    first=["--gpu", "--context"],
)
@click.argument("sources", type=SRC, nargs=-1, required=True, metavar="SRC...")
@other_option("--tensors", "glob", metavar="GLOB", help="List the matching tensors instead.")
@click.option("--serve", is_flag=True, help="Print the command that serves it instead.")
@other_option("--drafter", type=SRC, help="Print the serve command for this DFlash or EAGLE3 drafter, if it fits.")
@click.option("--memory", metavar="BYTES", help="The memory to fit in, on all GPUs. [default: the safe share of --gpu]")
@memory_options
@target_options
@verbose_option
@json_option
def inspect_command(
    sources: tuple[str, ...], glob: str | None, serve: bool, drafter: str | None, as_json: bool, **options: Any
) -> None:
    """Show architecture, schemes, sizes, the MTP head and the history, from the headers alone.

    With --gpu or --memory, also whether the model fits, its longest context and its speed. Several sources get
    a row each.

    \b
    Examples:
      ckpt-surgeon inspect Qwen/Qwen3.5-27B Qwen/Qwen3.5-35B-A3B-FP8 ./model --gpu rtx4090
      ckpt-surgeon inspect Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon inspect ./model --tensors 'layers.0.linear_attn.*'
      ckpt-surgeon inspect ./model --context 131072 --streams 4
      ckpt-surgeon inspect ./model --serve --tp 2 --gpu hopper --context 32768
    """
    from ckpt_surgeon import commands
    from ckpt_surgeon.cli import report as rendering
    from ckpt_surgeon.cli.plan import tp_sizes_in_words
    from ckpt_surgeon.engines.serve import Requirements, Serving

    if glob is not None and (serve or drafter):
        raise click.UsageError("--tensors does not go with --serve or --drafter.")
    if len(sources) > 1:
        if glob is not None or serve or drafter:
            raise click.UsageError("--tensors, --serve and --drafter take only one source.")
        _compare(sources, as_json, options)
        return
    checkpoint = commands.open_despite_damage(sources[0])
    facts = commands.inspect(checkpoint, tensors=glob, serve=serve, drafter=drafter, **options)
    _warn_of_damage(checkpoint)
    advice = Serving(**facts["serve"]) if "serve" in facts else None
    if as_json:
        say_json({"serve": rendering.serving_as_json(advice)} if advice else _with_flags(facts))
    elif advice:
        rendering.show_serving(advice, [*advice.cautions, tp_sizes_in_words(advice)])
    elif glob is not None:
        rows = [
            [row["name"], row["dtype"], str(row["shape"]), size(row["bytes"]), row["file"]] for row in facts["tensors"]
        ]
        table([["Tensor", "Dtype", "Shape", "Size", "File"], *rows], "<<<><")
    elif "adapter" in facts:
        _show_adapter(facts, sources[0])
    else:
        _show(facts, tp_sizes_in_words(Requirements(**facts["engine"])))
        if "fits" in facts:
            say()
            _show_capacity([{"source": sources[0]} | facts], options)
        _warn_of_engine(checkpoint, options)


def _warn_of_engine(checkpoint: "Checkpoint", options: dict[str, Any], prefix: str = "") -> None:
    from ckpt_surgeon.core.finding import merged
    from ckpt_surgeon.engines.advice import findings

    faults = merged(findings(checkpoint.for_target(options["tp"], options["gpu"], options["engine"])))
    for fault in faults:
        if fault.severity != "note":
            note(f"warning: {prefix}{fault.message} See 'ckpt-surgeon check'.")


def _warn_of_damage(checkpoint: "Checkpoint", prefix: str = "") -> None:
    from ckpt_surgeon.checks.other_kinds import is_adapter
    from ckpt_surgeon.core.finding import merged

    for finding in merged(checkpoint.base.findings)[:3]:
        if finding.severity != "note" and not (finding.code == "config-missing" and is_adapter(checkpoint)):
            note(f"warning: {prefix}{finding.message} See 'ckpt-surgeon check'.")


def _with_flags(facts: dict[str, Any]) -> dict[str, Any]:
    return facts | {"to_fit": list(map(with_flags, facts["to_fit"]))} if "to_fit" in facts else facts


def _compare(sources: tuple[str, ...], as_json: bool, options: dict[str, Any]) -> None:
    from ckpt_surgeon import commands

    rows = []
    for source in sources:
        checkpoint = commands.open_despite_damage(source)
        _warn_of_damage(checkpoint, f"{source}: ")
        _warn_of_engine(checkpoint, options, f"{source}: ")
        # Of several models, only some may have an MTP head.
        own = options if checkpoint.mtp_modules else options | {"drafts": None}
        rows.append({"source": source} | _with_flags(commands.inspect(checkpoint, **own)))
    if as_json:
        say_json({"sources": rows})
    else:
        _show_capacity(rows, options)


def _show_capacity(sources: list[dict[str, Any]], options: dict[str, Any]) -> None:
    """A row for each source, without the columns that are known for none."""
    from ckpt_surgeon.analysis.capacity import SHORTEST_USEFUL_CONTEXT
    from ckpt_surgeon.analysis.serve_limits import budget_cautions
    from ckpt_surgeon.analysis.speed import ACCEPTANCE, MEASURED_ON
    from ckpt_surgeon.core.target import Target

    rows = [["Source", "Parameters", "Size", "Fits", "Longest context", "Tokens/s", "With drafts"]]
    for facts in sources:
        speed, longest = facts.get("speed"), facts.get("longest_context")
        fits = {True: "yes", False: "no", None: "unknown" if facts.get("budget") else ""}[facts.get("fits")]
        row = [facts["source"], quantity(facts["parameters"]), size(facts["bytes"]), fits]
        row.append("" if longest is None else f"{longest:,}")
        row.append(f"{speed['tokens_per_second_without_drafts']:,.0f}" if speed else "")
        row.append(f"{facts['tokens_per_second']:,.0f}" if speed and speed["drafts"] else "")
        rows.append(row)
    shown = [column for column in zip(*rows, strict=True) if any(column[1:])]
    table(list(zip(*shown, strict=True)), "<" + ">" * (len(shown) - 1))
    say()
    if (budget := next((facts["budget"] for facts in sources if facts.get("budget") is not None), None)) is not None:
        context = options["context"]
        load = counted(context, "token") if context else f"{SHORTEST_USEFUL_CONTEXT:,} tokens or more"
        whose = "" if options["memory"] else f", which is safe to use on {options['tp'] or 1} x {options['gpu']}"
        say(f"To fit means {counted(options['streams'] or 1, 'stream')} of {load} in {size(budget)}{whose}.")
        for caution in budget_cautions(Target().updated(options["tp"], options["gpu"]), budget):
            note(f"warning: {caution}")
    else:
        say("To see what fits, give --memory, or a device such as --gpu rtx4090.")
    if speeds := [facts["speed"] for facts in sources if facts.get("speed")]:
        gpu = speeds[0]["gpu"]
        basis = "predicted from its measured kernels" if gpu == MEASURED_ON.name else "estimated from its bandwidth"
        traffic = ", without the traffic between GPUs" if (options["tp"] or 1) > 1 else ""
        say(f"Speeds are for one stream at a short context on {gpu}, {basis}{traffic}.")
        if drafts := sorted({speed["drafts"] for speed in speeds} - {0}):
            say(f"With drafts means {' or '.join(map(str, drafts))} a step, at {ACCEPTANCE:.0%} acceptance.")
    elif budget is not None and not options["gpu"]:
        say("For speeds, give --gpu.")
    for facts in sources:
        if facts.get("fits") and not facts["family"]:
            say(f"The cache of {facts['source']} is taken for plain attention, since its architecture is not listed.")
        if facts.get("fits") is False and facts["needed"] and facts["needed"] <= facts["budget"]:
            say(
                f"{facts['source']} fits in memory, but its own longest context is {facts['longest_context']:,} tokens."
            )
        elif facts.get("fits") is False and facts["needed"]:
            advice = " It would fit with:" if facts["to_fit"] else " Even 2 bits a weight would not fit."
            say(f"{facts['source']} needs {size(facts['needed'])}.{advice}")
            for number, way in enumerate(facts["to_fit"]):
                say(f"- {'or ' if number else ''}{with_flags(way)}")


def memory_lines(memory: dict[str, int]) -> list[list[str]]:
    load = f"{counted(memory['streams'], 'stream')} of {counted(memory['context'], 'token')}"
    if memory["drafts"]:
        load += f" and {counted(memory['drafts'], 'draft')}"
    names = {
        "weights": "weights",
        "kv_cache": "KV cache",
        "recurrent_state": "recurrent state",
        "padding": "padding of pages",
        "allowance": "allowance for the engine",
    }
    parts = ", ".join(f"{size(memory[key])} {name}" for key, name in names.items() if memory[key])
    return [["Memory", f"{size(memory['total'])} for {load}"], *([["", parts]] if is_verbose() else [])]


def _drafter_in_words(drafter: dict[str, Any]) -> str:
    block = f" (blocks of {drafter['block_size']})" if drafter["block_size"] else ""
    text = f"{counted(drafter['drafts'], 'draft')} a step{block}, "
    text += f"from {drafter['draft_vocabulary']:,} of {drafter['vocabulary']:,} tokens"
    return f"{text}; borrows the model's {' and '.join(drafter['borrows'])}" if drafter["borrows"] else text


def _show_adapter(facts: dict[str, Any], source: str) -> None:
    adapter = facts["adapter"]
    stated = {key: "not stated" if value is None else f"{value!s:.200}" for key, value in adapter.items()}
    lines = [
        ["PEFT adapter", "{method}, rank {rank}, alpha {alpha}".format(**stated)],
        ["Base", stated["base"]],
        ["Weights", f"{quantity(facts['parameters'])} parameters, {size(facts['bytes'])}"],
        *([title, name] for title, name in zip_longest(["Changes"], adapter["modules"][:_MODULES_SHOWN], fillvalue="")),
    ]
    table(lines, "<<")
    say()
    say(f"It is no model by itself. To make one: ckpt-surgeon merge-lora --adapter {shlex.quote(source)} -o OUT")


def _show(facts: dict[str, Any], tp_sizes: str) -> None:
    from ckpt_surgeon.cli.plan import schemes_in_words

    mtp, in_mtp = facts["mtp"], [role for role in facts["roles"] if role["role"].startswith("mtp")]
    head = (
        f"{size(mtp['bytes'])} of {schemes_in_words(r['scheme'] for r in in_mtp)}" if mtp["present"] else "none stored"
    )
    if mtp["problem"]:
        head += f"; {mtp['problem']}"
    layout = [counted(facts[f"{part}s"], part) for part in ("layer", "expert") if facts[f"{part}s"]]
    dialect = "" if facts["dialect"] == "none" else f", in the format of {facts['dialect']:.60}"
    lines = [
        ["Architecture", ", ".join([f"{facts['architecture']:.60} ({facts['family'] or 'unknown family'})", *layout])],
        ["Weights", f"{quantity(facts['parameters'])} parameters, {size(facts['bytes'])}{dialect}"],
        ["Drafter", _drafter_in_words(facts["drafter"])] if "drafter" in facts else ["MTP head", head],
        ["Engine", "{engine} {min_version} or later, {reason}".format(**facts["engine"])],
        ["GPUs", tp_sizes],
        *(memory_lines(facts["memory"]) if "memory" in facts else ()),
    ]
    if is_verbose():
        lines.append(["Files", f"{counted(facts['tensors'], 'tensor')} in {counted(facts['shards'], 'shard')}"])
        lines.append(["Read per token", f"{size(facts['bytes_per_token'])} of weights"])
    for build in facts["history"][-(_LAST_BUILDS if is_verbose() else 1) :]:
        passes, sources = (", ".join(item["name"] for item in build[key]) for key in ("passes", "sources"))
        lines.append(["Built from", f"{sources}, by the passes {passes or '(none)'}" if is_verbose() else sources])
    table(lines, "<<")
    if is_verbose() or "fits" not in facts:
        shown = [role for role in facts["roles"] if is_verbose() or role not in in_mtp]
        rows = [[role["role"], role["scheme"], quantity(role["parameters"]), size(role["bytes"])] for role in shown]
        say()
        table([["Role", "Scheme", "Parameters", "Size"], *rows], "<<>>")


@command("diff", short_help="Compare two checkpoints module by module, across formats.")
@click.argument("a", type=SRC, metavar="A")
@click.argument("b", type=SRC, metavar="B")
@jobs_option
@verbose_option
@json_option
def diff_command(a: str, b: str, jobs: int | None, as_json: bool) -> int:
    """Show what was added, removed or changed from A to B, with the relative error of the decoded values.

    The error is the distance from A, so it does not say which side is more exact. 'repacked' means the same codes in
    another format. Exits 1 if anything differs.

    \b
    Example:
      ckpt-surgeon diff ./model-int4 ./model-int4fp8
    """
    from ckpt_surgeon.analysis import diff
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    first, second = open_checkpoint(a), open_checkpoint(b)
    matched = diff.pairs(first, second)
    with progress("Comparing", diff.bytes_to_compare(matched)) as advance:
        report = diff.report(first, second, matched, jobs, advance)
    if as_json:
        say_json(report)
    else:
        _show_differences(report)
    return 0 if report["identical"] else 1


def _percent(error: float | None) -> str:
    if error is None:
        return ""
    return "NaN" if isnan(error) else f"{100 * error:.3g}%"


def _show_differences(report: dict[str, Any]) -> None:
    most = _MANY_DIFFERENCES if is_verbose() else _FEW_DIFFERENCES
    rows = [
        [
            row["role"],
            row["status"],
            row["a"] or "-",
            row["b"] or "-",
            f"{row['modules']:,}",
            _percent(row["worst_error"]),
        ]
        for row in report["roles"]
        if is_verbose() or row["status"] != "identical"
    ]
    if rows:
        table([["Role", "Status", "A", "B", "Modules", "Worst error"], *rows], "<<<<>>")
    modules = report["modules"]
    measured = [[module["name"], _percent(module["error"])] for module in modules if module["error"]]
    unmatched = [[module["name"], module["status"]] for module in modules if module["error"] is None]
    for title, lines in (("Worst modules", measured), ("Not comparable", unmatched)):
        if shown := lines[:most]:
            say()
            table([[f"{title} ({len(shown)} of {len(lines):,})", ""], *shown], "<>")
    # The table of roles says more than the keys of two quantization configs.
    config = sorted(report["config"], key=lambda entry: entry["key"].startswith("quantization_config"))
    if rows := [[entry["key"], _short(entry["a"]), _short(entry["b"])] for entry in config[:most]]:
        say()
        table([[f"Config ({len(rows)} of {len(config):,})", "A", "B"], *rows], "<<<")
    if report["identical"]:
        say("The checkpoints are identical.")


def _short(value: object) -> str:
    text = "-" if value is None else json.dumps(value)
    return text if len(text) <= 30 else f"{text[:27]}..."

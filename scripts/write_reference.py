"""Write the pages under docs/reference from the code. tests/test_docs.py checks that they are up to date."""

import inspect
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import ckpt_surgeon as surgeon
from ckpt_surgeon import limits
from ckpt_surgeon.codecs.table import CODECS, ENCODINGS
from ckpt_surgeon.core.catalogue import CATALOGUE
from ckpt_surgeon.core.devices import DEVICES, TYPICAL
from ckpt_surgeon.families import allow_list
from ckpt_surgeon.families.table import FAMILIES
from ckpt_surgeon.recipe import PASSES
from ckpt_surgeon.units import size

FOLDER = Path(__file__).parents[1] / "docs/reference"
_NOTICE = "<!-- scripts/write_reference.py writes this page. -->"


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (heading, ["---"] * len(heading), *rows))


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def findings() -> list[str]:
    def shown(fix: str) -> str:
        return re.sub(r"(?<!')(?:ckpt-surgeon|hf|vllm) \S+ .*", r"`\g<0>`", fix.format(source="SRC"))

    rows = [(f"`{code}`", symptom, shown(fix)) for code, (symptom, fix) in sorted(CATALOGUE.items())]
    intro = "These are the codes that [`check`](../diagnose.md) reports. Search this page for your symptom."
    return ["# Findings", intro, _table(["Code", "Symptom", "Usual fix"], rows)]


def formats() -> list[str]:
    written = [
        (f"`{name}`", encoding.label, "yes" if encoding.codec.grid(encoding.bits) else "no")
        for name, encoding in ENCODINGS.items()
    ]
    read = [(" ".join(inspect.getdoc(codec).split()), _code(sorted(codec.weight_parts))) for codec in reversed(CODECS)]
    return [
        "# Formats",
        "[`quantize`](../quantize.md) writes these schemes, and `bf16` decodes.",
        _table(["`--scheme`", "Shown as", "Can be calibrated"], written),
        "Beside 16-bit and 32-bit floats, these formats are read and decoded:",
        _table(["Format", "Name of its weight"], read),
    ]


def architectures() -> list[str]:
    families = [(each.name, _code(each.classes), "yes" if each.has_mtp else "no") for each in FAMILIES if each.classes]
    tried = []
    for key, entry in json.loads(allow_list.FILE.read_text())["vllm"].items():
        layers = allow_list.Layers(**entry)
        tried.append((key, _code(sorted({*layers.fails, *layers.no_config, *layers.no_name, *layers.read_directly}))))
    return [
        "# Architectures",
        "For these families, the MTP head, the cache and the shapes that the config implies are known.",
        _table(["Family", "`model_type`", "MTP head"], families),
        "Small models of the classes below were tried in vLLM's loader. Builds avoid the schemes that it gets wrong.",
        _table(["Class", "Layers that some or all schemes fail in"], tried),
    ]


def devices() -> list[str]:
    rows = [
        (
            f"`{name}`",
            each.generation,
            *map(size, (each.memory, each.safe_memory, each.allowance)),
            f"{each.bandwidth_gb:,}",
        )
        for name, each in DEVICES.items()
    ]
    typical = ", ".join(f"`{name}` that of `{device}`" for name, device in TYPICAL.items() if name != device)
    return [
        "# Devices",
        "The memory sizes are approximate. The small Spark's assumes that it reserves as much as the large one.",
        _table(["`--gpu`", "Generation", "Usable memory", "Safe share", "For the engine", "GB a second"], rows),
        f"A generation gives no budget, and has a device's speed: {typical}.",
    ]


def limit_table() -> list[str]:
    described = re.findall(r"^(\w+) = \S+  # (.*)$", inspect.getsource(limits), re.MULTILINE)
    rows = [(meaning, f"{getattr(limits, name):,.0f}") for name, meaning in described]
    return ["# Limits", _table(["What", "At most"], rows)]


def python() -> list[str]:
    parts = ["# Python functions and passes", "Those marked as a pass can stand in a [recipe](../python.md#recipes)."]
    for name in sorted(surgeon.__all__, key=str.lower):
        member = getattr(surgeon, name)
        parts.append(f"## `{name}`" + (" (a pass)" if name in PASSES else ""))
        if inspect.isfunction(member):
            signature = inspect.signature(member)
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
            parts.append(f"`{name}{inspect.Signature(bare)}`")
        parts.append(inspect.getdoc(member))
    return parts


def pages() -> dict[str, str]:
    writers = {each.__name__: each for each in (findings, formats, architectures, devices, python)}
    writers["limits"] = limit_table
    return {f"{name}.md": "\n\n".join([_NOTICE, *write()]) + "\n" for name, write in writers.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text)

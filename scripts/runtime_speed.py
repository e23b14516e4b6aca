"""Time the whole commands that run a model: `eval`, a calibrated `hybrid`, and `fit --dry-run`.

    python scripts/runtime_speed.py FOLDER [--size 35b] [--layers N] [--device cuda] [--only eval] [--profile]

The models come from synthetic.py and stay in FOLDER. At 35b, each layer needs about 3 GB there. The weights are random,
so the scores and choices mean nothing.
"""

import argparse
import json
import os
import pstats
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import synthetic

_EVAL_TOKENS, _TEXT_TOKENS = 32_768, 300_000
# Runs a command, and then prints the most GPU memory that it held.
_PROGRAM = """
import atexit, sys
from ckpt_surgeon.cli.main import main
atexit.register(lambda: print(sys.modules["torch"].cuda.max_memory_reserved()))
main()
"""


def write_tokenizer(folder: Path, size: int) -> list[str]:
    """Gives the words that it reads as one token each, which are spread over the vocabulary."""
    vocabulary = {f"<{number}>": number for number in range(size)}
    words = list(vocabulary)[:: max(2, size // 8000)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [{"id": vocabulary[word], "content": word} | flags for word in words]
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": added, "model": model}))
    return words


def prepare(folder: Path, size: str, layers: int | None) -> None:
    """Write the models and the text, in other processes, since a child's peak memory starts at its parent's."""
    if (folder / "text.txt").exists():
        return
    shape = synthetic.SIZES[size]
    with ProcessPoolExecutor(1) as writer:
        writer.submit(synthetic.write_pair, folder, replace(shape, layers=layers or shape.layers)).result()
    vocabulary = json.loads((folder / "int4/config.json").read_text())["text_config"]["vocab_size"]
    words = write_tokenizer(folder / "int4", vocabulary)
    surgeon = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    surgeon([sys.executable, "-m", "ckpt_surgeon", "hybrid", "--int4", "int4", "--fp8", "fp8", "-o", "hybrid"])
    shutil.rmtree(folder / "fp8")
    surgeon([sys.executable, "-m", "ckpt_surgeon", "quantize", "int4", "--select=*", "--scheme=bf16", "-o", "bf16"])
    (folder / "text.txt").write_text("".join(random.Random(0).choices(words, k=_TEXT_TOKENS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=synthetic.SIZES, default="tiny")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="*", default=["eval", "hybrid", "fit"])
    parser.add_argument("--profile", action="store_true", help="also show where the time goes, which costs some")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    prepare(folder, arguments.size, arguments.layers)
    budget = sum(path.stat().st_size for path in folder.glob("bf16/*.safetensors")) // 3
    commands = {
        "eval": f"int4 hybrid --text text.txt --max-tokens {_EVAL_TOKENS}",
        "hybrid": "--bf16 bf16 --calibration text.txt -o calibrated",
        "fit": f"bf16 --size {budget} --calibration text.txt --measurements measurements.json --dry-run",
    }
    (folder / "command.py").write_text(_PROGRAM)
    python = [sys.executable, *(["-m", "cProfile", "-o", "profile"] if arguments.profile else []), "command.py"]
    for name in arguments.only:
        command, began = [*python, name, *commands[name].split(), "--device", arguments.device], time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(output)
        memory = (
            f"{usage.ru_maxrss * 1024 / 1e9:.1f} GB of main memory, {int(output.split()[-1]) / 1e9:.1f} GB on the GPU"
        )
        print(f"{name}: {time.perf_counter() - began:.1f} s, {memory}", flush=True)
        shutil.rmtree(folder / "calibrated", ignore_errors=True)
        (folder / "measurements.json").unlink(missing_ok=True)
        if arguments.profile:
            pstats.Stats(str(folder / "profile")).sort_stats("cumulative").print_stats("ckpt_surgeon|modeling_", 70)


if __name__ == "__main__":
    main()

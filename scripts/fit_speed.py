"""Time `fit` of a BF16 model with its INT4 release: the measuring, a second budget, and the build with its score.

    python scripts/fit_speed.py FOLDER [--size 35b] [--layers N] [--device cuda] [--gpu hopper] [--tokens N]
    python scripts/fit_speed.py FOLDER --size 35b --mixed

The weights are random, so the choices mean nothing. At 35b, 4 layers need about 25 GB in FOLDER. With --mixed it only
writes FOLDER/mixed, which has as many schemes as a fitted model can have, to time in an engine beside FOLDER/hybrid.
"""

import argparse
import shutil
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import synthetic
from eval_speed import prepare

import ckpt_surgeon as cs

_TEXT_TOKENS = 300_000


def write_mixed(folder: Path) -> None:
    """Five schemes for experts and shared experts, some of which `fit` leaves out once it is told the GPU."""
    hybrid = result = cs.open(folder / "hybrid")
    layers = range(hybrid.config["text_config"]["num_hidden_layers"])
    schemes = [("int4", 32), ("nvfp4", 128), ("int8", 64), ("fp8-channel", 128), ("int4", 64)]
    for role, chosen in (("routed-experts", layers[::4]), ("shared-experts", layers)):
        for layer, (scheme, group) in zip(chosen, cycle(schemes)):
            result = cs.quantize(result, f"layers.{layer}:{role}", scheme, group_size=group)
    result = cs.quantize(result, [f"layers.{layer}:linear-attention" for layer in layers[::4]], "nvfp4")
    cs.save(cs.quantize(result, "lm-head", "int8"), folder / "mixed", force=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=synthetic.SIZES, default="tiny")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gpu", default="hopper")
    parser.add_argument("--tokens", help="to round on")
    parser.add_argument("--mixed", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder
    prepare(folder, arguments.size, arguments.layers, _TEXT_TOKENS)
    if arguments.mixed:
        write_mixed(folder)
        return
    if not (folder / "bf16").exists():
        cs.save(cs.quantize(cs.open(folder / "int4"), "*", "bf16"), folder / "bf16")
    (folder / "measurements.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "fitted", ignore_errors=True)

    fit = [sys.executable, "-m", "ckpt_surgeon", "fit", folder / "bf16", "--with", folder / "int4"]
    fit += ["--calibration", folder / "text.txt", "--measurements", folder / "measurements.json"]
    fit += ["--device", arguments.device, "--gpu", arguments.gpu]
    fit += ["--calibration-tokens", arguments.tokens] if arguments.tokens else []
    size = cs.open(folder / "hybrid").nbytes
    for name, options in (
        ("measuring", ["--size", str(size * 11 // 10), "--dry-run"]),
        ("another budget", ["--size", str(size), "--dry-run"]),
        ("building and scoring", ["--size", str(size), "-o", folder / "fitted"]),
    ):
        began = time.perf_counter()
        subprocess.run([*fit, *options], check=True, stdout=subprocess.DEVNULL)
        print(f"{name}: {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()

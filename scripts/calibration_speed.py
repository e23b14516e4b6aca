"""Time the calibration of a few layers' experts, as `hybrid --bf16` rounds them, and scale that to the full depth.

    python scripts/calibration_speed.py FOLDER [--size 35b] [--layers 4] [--tokens 262144] [--device cuda] [--profile]

The weights are random, and stay in FOLDER. At 35b, 4 layers need about 25 GB there.
"""

import argparse
import cProfile
import pstats
import resource
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import synthetic
from eval_speed import prepare

import ckpt_surgeon as cs
from ckpt_surgeon import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=synthetic.SIZES, default="tiny")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=262_144)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--profile", action="store_true", help="also show where the time goes, which costs some")
    arguments = parser.parse_args()
    folder = arguments.folder
    prepare(folder, arguments.size, arguments.layers, arguments.tokens)
    if not (folder / "bf16").exists():
        decode = ["quantize", folder / "int4", "--select", "*", "--scheme", "bf16", "-o", folder / "bf16"]
        subprocess.run([sys.executable, "-m", "ckpt_surgeon", *decode], check=True, capture_output=True)

    import torch

    settings = {"calibration": folder / "text.txt", "calibration_tokens": arguments.tokens, "device": arguments.device}
    plan = build.plan(cs.hybrid(cs.open(folder / "bf16"), **settings))
    began = time.perf_counter()
    with (
        cProfile.Profile() if arguments.profile else nullcontext() as profile,
        plan.carried_out(folder / "calibrated", lambda share: None) as outcome,
    ):
        seconds = time.perf_counter() - began
    depth = synthetic.SIZES[arguments.size].layers
    print(f"{arguments.layers} layers on {plan.run.sample.tokens:,} tokens: {seconds:.1f} s", outcome.report)
    print(f"extrapolated to {depth} layers: {seconds * depth / arguments.layers / 60:.1f} minutes")
    print(f"peak main memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    if torch.cuda.is_initialized():
        print(f"peak memory on {torch.cuda.get_device_name()}: {torch.cuda.max_memory_reserved() / 1e9:.2f} GB")
    if profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats("runtime|modeling_|moe", 45)


if __name__ == "__main__":
    main()

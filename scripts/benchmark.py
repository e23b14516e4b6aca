"""Time the commands on synthetic checkpoints with the shapes of Qwen3.5-35B-A3B, beside their baselines.

It needs Linux, torch, and 50 GB in FOLDER, on a file system with direct I/O. Each suite frees its space when it ends.
Each command starts with its inputs out of the page cache, and its time includes the flush to disk. Memory is the peak
of all its processes together. A disk's speed drifts, so compare times only within one run.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

SURGEON = [sys.executable, "-m", "ckpt_surgeon"]
SUITES = ["pair", "many", "giant"]
# Where filling the page cache is slow, as in a virtual machine, `cp` is too easy to beat. These bypass the cache, and
# keep the disk busy with six files at a time.
DIRECT_COPY = """mkdir "$1" && cd "$2" && printf '%s\\0' *.safetensors |
    xargs -0 -P 6 -I {} dd if={} of="$1/{}" bs=16M iflag=direct oflag=direct"""
DIRECT_READ = """printf '%s\\0' "$1"/*.safetensors "$2"/*.safetensors |
    xargs -0 -P 6 -I {} dd if={} of=/dev/null bs=16M iflag=direct"""
Job = tuple[str, list[object]]


class Measurement(NamedTuple):
    seconds: float
    processor_seconds: float
    memory: int  # the peak of all its processes together
    page_cache: int  # its growth


def make_inputs(folder: Path, suite: str, size: str, layers: int) -> None:
    import numpy as np
    import synthetic

    shape = replace(synthetic.SIZES[size], layers=layers)
    if suite == "pair":
        synthetic.write_pair(folder, shape)
    elif suite == "many":
        # As many tensors as the pair, and ten times that, all small.
        small = replace(synthetic.SIZES["tiny"], hidden=128, layers=layers, shard_bytes=500_000_000, repeats=True)
        for factor in (1, 10):
            synthetic.write_pair(folder / f"x{factor}", replace(small, experts=shape.experts * factor))
    else:
        (folder / "giant").mkdir()
        band = synthetic.normal("giant", (4096, 8192))
        weight = np.resize(band, (305_280 if size == "35b" else 4096, 8192))
        for number, (leaf, array) in enumerate({"up_proj": weight, "down_proj": band}.items()):
            tensors = {f"model.layers.0.mlp.{leaf}.weight": synthetic.Stored("BF16", array)}
            synthetic.write_shard(folder / "giant" / f"model-{number}.safetensors", tensors)


def plain_builder(base: Path, donor: Path, out: Path) -> None:
    """What one-off scripts do. It swaps the side layers and repacks nothing."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    where = json.loads((donor / "model.safetensors.index.json").read_text())["weight_map"]
    sides = {name.rpartition(".")[0] for name in where if name.endswith("_scale_inv") and ".experts." not in name}
    readers = {file: safe_open(donor / file, "pt") for file in set(where.values())}
    out.mkdir()
    for path in sorted(base.glob("*.safetensors")):
        tensors = {}
        for name, tensor in load_file(path).items():
            module, _, part = name.rpartition(".")
            if module not in sides:
                tensors[name] = tensor
            elif part in ("weight", "qweight"):
                tensors |= {
                    n: readers[where[n]].get_tensor(n) for n in (f"{module}.weight", f"{module}.weight_scale_inv")
                }
        save_file(tensors, out / path.name, {"format": "pt"})


def hash_in_memory(folder: Path, cores: int) -> None:
    """As many bytes as the shards hold, on all cores and without the disk."""
    block = os.urandom(1 << 21)
    blocks = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // len(block)

    def share(count: int) -> None:
        digest = hashlib.sha256()
        for _ in range(count):
            digest.update(block)

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(share, [blocks // cores] * cores))


def jobs(folder: Path, suite: str, thread_counts: list[str], cores: int) -> Iterator[Job]:
    """In order: later jobs work on the output of `hybrid`. A job without a name only prepares the next.

    A disk's speed drifts, so each direct read or copy runs just before the job that is held against it.
    """
    base, donor, out, second = (folder / name for name in ("int4", "fp8", "out", "second"))
    clear = ("", ["rm", "-rf", out, second])
    if suite == "pair":
        hybrid = [*SURGEON, "hybrid", "--int4", base, "--fp8", donor, "-o", out]
        read_both = ["sh", "-c", DIRECT_READ, "sh", base, out]
        yield from (clear, ("plain builder", [sys.executable, __file__, folder, "--step", "plain"]))
        yield from (clear, ("cp -r", ["cp", "-r", base, out]))
        yield "reading it and a copy", read_both
        yield "diff with a copy", [*SURGEON, "diff", base, out]
        for count in thread_counts:
            yield from (clear, (f"hybrid --jobs {count}", [*hybrid, "--jobs", count]))
        yield from (clear, ("direct copy", ["sh", "-c", DIRECT_COPY, "sh", out, base]))
        yield from (clear, ("hybrid --dry-run", [*hybrid, "--dry-run"]), ("hybrid", hybrid))
        yield "hashing alone", [sys.executable, __file__, folder, "--step", "hash", "--cores", cores]
        yield "reading it and the hybrid", read_both
        yield "diff with the hybrid", [*SURGEON, "diff", base, out]
        yield "verify", [*SURGEON, "verify", out]
        yield "check --values", [*SURGEON, "check", out, "--values"]
        yield from ((name, [*SURGEON, name, out]) for name in ("check", "inspect", "audit-sigma"))
        yield "audit-sigma --fix --link", [*SURGEON, "audit-sigma", out, "--fix", "--link", "-o", second]
        yield from (clear, ("hybrid --mtp none", [*hybrid, "--mtp", "none"]))
        yield "add-mtp", [*SURGEON, "add-mtp", "--target", out, "--source", donor]
        yield "--help", [*SURGEON, "--help"]
    elif suite == "many":
        for pair in ("x1", "x10"):
            sources = ["--int4", folder / pair / "int4", "--fp8", folder / pair / "fp8"]
            yield from (clear, (f"hybrid, {pair} small tensors", [*SURGEON, "hybrid", *sources, "-o", out]))
            yield f"check, {pair} small tensors", [*SURGEON, "check", out]
    else:
        quantize = [*SURGEON, "quantize", folder / "giant", "-o", out, "--select"]
        yield from (clear, ("giant tensor, copied", [*quantize, "down_proj", "--scheme", "int4"]))
        for scheme in ("fp8-block", "int4"):
            yield from (clear, (f"giant tensor, {scheme}", [*quantize, "up_proj", "--scheme", scheme]))


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes() -> int:
    return 1024 * next(
        int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("Cached:")
    )


def memory_with_workers(pid: int) -> int:
    """Pages that the processes share count once. 0 without workers, where the kernel's own peak is exact."""
    workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    total = 0
    for process in [pid, *workers] if workers else ():
        with suppress(OSError):  # it has just ended
            lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
            total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total


def measure(name: str, command: list[object]) -> Measurement:
    memory, ended = [], threading.Event()

    def sample_memory() -> None:
        while not ended.wait(1):
            with suppress(OSError):
                memory.append(memory_with_workers(process.pid))

    cached, started = cached_bytes(), time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        threading.Thread(target=sample_memory, daemon=True).start()
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        ended.set()
    os.sync()
    seconds = time.perf_counter() - started
    # These two exit with 1, since they find outliers and differences.
    finds_something = name in ("audit-sigma", "diff with the hybrid")
    if os.waitstatus_to_exitcode(status) != int(finds_something):
        sys.exit(f"{command} failed:\n{errors.decode()}")
    peak = max([usage.ru_maxrss * 1024, *memory])
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, peak, max(0, cached_bytes() - cached))


def print_table(results: dict[str, list[Measurement]]) -> None:
    print("| Job | Seconds | Range | Processor seconds | Memory (MB) | Page cache (MB) |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, runs in results.items():
        seconds, processor, memory, cache = zip(*runs, strict=True)
        times = f"{statistics.median(seconds):.1f} | {min(seconds):.1f}-{max(seconds):.1f}"
        sizes = f"{max(memory) / 1e6:,.0f} | {max(cache) / 1e6:,.0f}"
        print(f"| `{name}` | {times} | {statistics.median(processor):.1f} | {sizes} |")


def print_ratios(results: dict[str, list[Measurement]]) -> None:
    seconds = {name: [run.seconds for run in runs] for name, runs in results.items()}
    # `hybrid` has to copy and to hash, so it cannot be faster than the slower of the two.
    copies = map(min, seconds["cp -r"], seconds["direct copy"])
    seconds["its floor"] = list(map(max, copies, seconds["hashing alone"]))
    for job, baseline in (
        ("hybrid", "its floor"),
        ("hybrid --dry-run", "hybrid"),
        ("diff with a copy", "reading it and a copy"),
        ("diff with the hybrid", "reading it and the hybrid"),
    ):
        ratios = [ours / theirs for ours, theirs in zip(seconds[job], seconds[baseline], strict=True)]
        print(f"{job} / {baseline}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on the disk to measure")
    parser.add_argument("--runs", type=int, default=3, help="how often to time each command (default: 3)")
    parser.add_argument("--jobs", default="", help="also time hybrid with these values of its --jobs, as in 1,4,12")
    parser.add_argument(
        "--suite",
        choices=SUITES,
        help="only an INT4 and FP8 pair, a million small tensors, or one tensor of 5 GB (default: all three)",
    )
    parser.add_argument("--layers", type=int, default=40, help="fewer need less disk (default: 40)")
    parser.add_argument(
        "--size", choices=["35b", "tiny"], default="35b", help="tiny is a quick test, whose times mean nothing"
    )
    parser.add_argument("--step", choices=["inputs", "plain", "hash"], help=argparse.SUPPRESS)
    parser.add_argument("--cores", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.layers < 8:
        parser.error("--layers must be at least 8, or audit-sigma has too few layers to compare")
    parent = arguments.folder.resolve()
    if arguments.step == "inputs":
        return make_inputs(parent, arguments.suite, arguments.size, arguments.layers)
    if arguments.step == "plain":
        return plain_builder(parent / "int4", parent / "fp8", parent / "out")
    if arguments.step == "hash":
        return hash_in_memory(parent / "out", arguments.cores)

    # This and the inputs come from other processes, since a child's peak memory starts from its parent's.
    ask = "from ckpt_surgeon.system import usable_cores; print(usable_cores())"
    cores = int(subprocess.check_output([sys.executable, "-c", ask]))
    thread_counts = [count for count in arguments.jobs.split(",") if count]
    parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Measurement]] = {}
    for suite in [arguments.suite] if arguments.suite else SUITES:
        with tempfile.TemporaryDirectory(prefix="ckpt-surgeon-benchmark-", dir=parent) as folder:
            shape = ["--suite", suite, "--size", arguments.size, "--layers", str(arguments.layers)]
            subprocess.run([sys.executable, __file__, folder, "--step", "inputs", *shape], check=True)
            for run in range(1, arguments.runs + 1):
                for name, command in jobs(Path(folder), suite, thread_counts, cores):
                    if not name:
                        subprocess.run(command, check=True)
                        continue
                    evict(Path(folder))
                    results.setdefault(name, []).append(measure(name, command))
                    print(f"run {run}: {name}: {results[name][-1].seconds:.2f} s", file=sys.stderr)
    print(f"\n{cores} cores; runs: {arguments.runs}; times are medians\n")
    print_table(results)
    if "hybrid" in results:
        print("\nRatios of the times within a run, as median and range:")
        print_ratios(results)


if __name__ == "__main__":
    main()

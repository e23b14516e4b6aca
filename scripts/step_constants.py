"""Fit the constants of ckpt_surgeon/analysis/speed.py to the results of `step_times.py`, and show the errors.

    python scripts/step_constants.py WORK [TIMES]

The kernels' constants come from the single layers, and the fixed costs from the cases that are not held out.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from step_cases import CASES, SCHEMES, checkpoint_of
from step_times import EXPERTS

from ckpt_surgeon.analysis import speed

TIMES = Path(__file__).with_name("step_times.jsonl")
_BYTES_PER_MICROSECOND = 1000 * speed.MEASURED_ON.bandwidth_gb


def weight_bytes(scheme: str) -> float:
    if scheme.startswith("int"):
        return int(scheme[3:]) / 8 + 2 / 128
    return {"bf16": 2, "nvfp4": 9 / 16}.get(scheme, 1)


def samples(lines: list[dict], scheme: str, *kinds: str) -> list[tuple[float, float]]:
    """The bytes read and the microseconds of each timed layer, at each number of rows."""
    found = []
    for line in lines:
        if line.get("scheme") == scheme and line.get("kind") in kinds and "us" in line:
            for rows, microseconds in line["us"].items():
                weights = line["shape"][0] * line["shape"][1]
                if line["kind"] in ("experts", "shared"):
                    weights *= 3 * EXPERTS * (1 - (1 - line["shape"][2] / EXPERTS) ** int(rows))
                found.append((weights * weight_bytes(scheme), microseconds))
    return found


def kernel_of(points: list[tuple[float, float]], most_efficiency: float = 1) -> speed.Kernel:
    read, times = np.array(points).T

    def errors(values: np.ndarray) -> np.ndarray:
        return (values[0] + read / (values[1] * _BYTES_PER_MICROSECOND)) / times - 1

    call, efficiency = least_squares(errors, [5, 0.5], bounds=([0, 0.1], [100, most_efficiency])).x.tolist()
    return speed.Kernel(round(call, 1), round(efficiency, 2))


def kernels_of(lines: list[dict], scheme: str) -> speed.Kernels:
    dense = kernel_of(samples(lines, scheme, "dense", "head"))
    # Four points leave the experts' efficiency loose, so it may not pass that of the best dense kernel.
    best = max(kernel_of(samples(lines, other, "dense", "head")).efficiency for other in SCHEMES)
    experts = kernel_of(samples(lines, scheme, "experts"), best)
    with_shared = [microseconds for _, microseconds in samples(lines, scheme, "shared")]
    alone = [microseconds for _, microseconds in samples(lines, "int4", "experts")[: len(with_shared)]]
    reading = 3 * 2048 * 512 * weight_bytes(scheme) / (dense.efficiency * _BYTES_PER_MICROSECOND)
    for_each_matrix = max(0, np.mean(with_shared) - np.mean(alone) - reading) / 2
    return speed.Kernels(dense, experts, dense._replace(microseconds=round(float(for_each_matrix), 1)))


def main(work: Path, times: Path = TIMES) -> None:
    lines = [json.loads(line) for line in times.read_text().splitlines()]
    for scheme in speed.KERNELS:
        speed.KERNELS[scheme] = kernels_of(lines, scheme)
        print(f'"{scheme}": Kernels({", ".join(f"Kernel{tuple(kernel)}" for kernel in speed.KERNELS[scheme])}),')

    measured = {line["name"]: 1000 * line["ms"] for line in lines if "ms" in line}
    cases = {case: checkpoint_of(case, work) for case in CASES if case.name in measured}
    fitted = [case for case in cases if not case.held_out]

    def errors(costs: np.ndarray) -> list[float]:
        speed.BLOCKS.update(zip(speed.BLOCKS, costs.tolist(), strict=False))
        speed.PROCESSOR.update(zip(speed.PROCESSOR, costs[len(speed.BLOCKS) :].tolist(), strict=True))
        steps = {case: speed.step_time(cases[case], case.drafts, speed.MEASURED_ON) / 1000 for case in fitted}
        return [step / measured[case.name] - 1 for case, step in steps.items()]

    # A maximum of two times has several local optima.
    starts = np.random.default_rng(0).uniform(0.1, 1, (8, 5)) * [40, 40, 3000, 2000, 2000]
    fits = [least_squares(errors, start, bounds=(0, np.inf), x_scale=start, diff_step=0.01) for start in starts]
    errors(min(fits, key=lambda fit: fit.cost).x.round())
    print(f"BLOCKS = {json.dumps(speed.BLOCKS)}\nPROCESSOR = {json.dumps(speed.PROCESSOR)}")

    for case, checkpoint in sorted(cases.items(), key=lambda item: (item[0].held_out, measured[item[0].name])):
        real, predicted = measured[case.name] / 1000, speed.step_time(checkpoint, case.drafts, speed.MEASURED_ON) / 1e6
        use = "held out" if case.held_out else "fitted"
        print(f"{case.name:34} {use:9} {real:6.2f} ms, predicted {predicted:6.2f} ({predicted / real - 1:+.1%})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Error feedback on single matrices, against the method as its papers state it."""

import pytest
import torch

from ckpt_surgeon.calibration import solver
from ckpt_surgeon.calibration.solver import Format, Hessians, HessianSum, Solver
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.codecs.weights import encode
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import from_array
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.fitting.trials import fp8_values
from ckpt_surgeon.runtime.device import cuda_graphs
from ckpt_surgeon.texts.reading import spread

ROWS, COLUMNS = 24, 160
SCHEMES = ["int4", "int6", "int8", "nvfp4"]


def format_of(scheme):
    encoding = ENCODINGS[scheme]
    grid = encoding.codec.grid(encoding.bits)
    return Format(grid, 16, torch.float8_e4m3fn) if scheme == "nvfp4" else Format(grid, 32, torch.bfloat16)


def problem(seed, tokens=2000):
    """Weights, and inputs whose columns are correlated and differ in size, as in a real model."""
    torch.manual_seed(seed)
    mixing = torch.randn(COLUMNS, COLUMNS) * torch.logspace(0, -1.5, COLUMNS)[:, None]
    return torch.randn(ROWS, COLUMNS) * 0.03, torch.randn(tokens, COLUMNS) @ mixing * torch.rand(COLUMNS)


def solve(scheme, weights, inputs, originals=None):
    """Each argument is a list, with one entry for each matrix."""
    sums = [HessianSum(COLUMNS, torch.device("cpu")) for _ in weights]
    for each, rounded, original in zip(sums, inputs, originals or inputs, strict=True):
        for part, original_part in zip(rounded.split(700), original.split(700), strict=True):
            each.add(part, original_part)
    format, stack = format_of(scheme), torch.stack(weights)
    return Solver(Hessians.stacked(sums)).solve(stack, [format], stack.abs().amax((1, 2)))[0]


def steps_of(solution):
    steps = solution.scales[0].double() / solution.global_scales[0]
    return steps.repeat_interleave(COLUMNS // steps.shape[1], dim=1)


def nearest(values, scheme):
    levels = torch.tensor(format_of(scheme).grid.levels, dtype=torch.float64)
    return levels[(values[..., None] - levels).abs().argmin(-1)]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(2))
def test_the_levels_are_those_of_optimal_brain_quantization(scheme, seed):
    weights, inputs = problem(seed)
    solution = solve(scheme, [weights], [inputs])
    steps, left, hessian = steps_of(solution), weights.double(), (inputs.T @ inputs).double()
    damping = solver._DAMPING + solver._DAMPING_FOR_FEW_TOKENS * COLUMNS / len(inputs)
    inverse = torch.linalg.inv(hessian + damping * hessian.diagonal().mean() * torch.eye(COLUMNS))
    levels = torch.zeros_like(left)
    for column in hessian.diagonal().argsort(descending=True):
        levels[:, column] = nearest(left[:, column] / steps[:, column], scheme)
        error = left[:, column] - levels[:, column] * steps[:, column]
        left -= torch.outer(error / inverse[column, column], inverse[column])
        inverse -= torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    # A value next to a boundary may fall either way in float32, which changes the rest of its row.
    assert (solution.levels[0] == levels).all(1).sum() >= ROWS - 2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_batch_gives_what_each_matrix_gives_alone(scheme):
    weights, inputs = zip(*(problem(seed, tokens) for seed, tokens in enumerate([900, 40, 2000])), strict=True)
    together = solve(scheme, weights, inputs)
    for index in range(3):
        alone = solve(scheme, [weights[index]], [inputs[index]])
        assert torch.equal(alone.scales[0], together.scales[index])
        assert (alone.levels[0] == together.levels[index]).all(1).sum() >= ROWS - 2


@pytest.mark.parametrize("scheme", ["int2", "int3"])
def test_refining_lowers_the_error_of_the_outputs(scheme):
    (weights, inputs), total = problem(0), HessianSum(COLUMNS, torch.device("cpu"))
    total.add(inputs, inputs)
    solver, peaks = Solver(Hessians.stacked([total])), weights.abs().max()[None]
    plain, refined = (
        solver.solve(weights[None], [format_of(scheme)], peaks, refines=each)[0] for each in (False, True)
    )
    assert ((refined.values()[0] - weights) @ inputs.T).norm() < 0.99 * (
        (plain.values()[0] - weights) @ inputs.T
    ).norm()


def test_widths_that_are_solved_side_by_side_equal_those_solved_alone():
    (weights, inputs), total = problem(0), HessianSum(COLUMNS, torch.device("cpu"))
    total.add(inputs, inputs)
    solver, peaks = Solver(Hessians.stacked([total])), weights.abs().max()[None]
    formats = [format_of(scheme) for scheme in ("int2", "nvfp4", "int5", "int3")]
    for format, together in zip(formats, solver.solve(weights[None], formats, peaks), strict=True):
        assert (together.levels == solver.solve(weights[None], [format], peaks)[0].levels).all(2).sum() >= ROWS - 2


def test_errors_of_earlier_layers_are_made_up_for():
    weights, originals = problem(0)
    inputs = originals + 0.2 * originals.roll(1, dims=1)

    def error(solution):
        return (inputs @ solution.values()[0].T - originals @ weights.T).norm()

    assert error(solve("int8", [weights], [inputs], [originals])) < 0.75 * error(solve("int8", [weights], [inputs]))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("case", ["no tokens", "zeros", "one token", "one token many times", "dead columns", "huge"])
def test_a_singular_covariance_stays_close_to_plain_rounding(scheme, case):
    weights, inputs = problem(0)
    weights[3], weights[5, :32] = 0, 0
    inputs = {
        "no tokens": inputs[:0],
        "zeros": inputs * 0,
        "one token": inputs[:1],
        "one token many times": inputs[:1].expand(2000, -1),
        "dead columns": inputs * (torch.arange(COLUMNS) % 40 == 0),
        "huge": inputs[:9] * 1e15,
    }[case]
    solution = solve(scheme, [weights], [inputs])
    assert solution.scales.isfinite().all() and solution.scales.ne(0).all()
    assert not solution.values()[0, 3].any()
    assert (solution.values()[0] - weights).norm() / weights.norm() < (0.012 if scheme == "int8" else 0.16)


def test_a_covariance_without_a_factor_gives_way():
    broken = torch.stack([torch.eye(4), torch.full((4, 4), 1e6) - 1e6 * torch.eye(4)])
    factor = solver._damped_factor(broken, torch.tensor([3.0, 0.0]))
    assert torch.equal(factor, torch.stack([2 * torch.eye(4), torch.eye(4)]))


@pytest.mark.parametrize("seed", range(20))
def test_windows_come_from_all_over_the_text(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 50, (200,)).tolist()
    wanted = int(torch.randint(300, 6000, ()))
    chosen = spread(lengths, wanted)
    taken = [lengths[index] for index in chosen]
    assert sum(taken[:-1]) < wanted and sum(taken) >= min(wanted, sum(lengths))
    first_half = sum(lengths[index] for index in chosen if index < 100)
    assert abs(first_half - min(1, wanted / sum(lengths)) * sum(lengths[:100])) < 50


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gpu_replays_what_it_would_launch_one_by_one(scheme):
    weights, inputs = (torch.stack(arrays).cuda() for arrays in zip(problem(0), problem(1), strict=True))
    sums, format = [HessianSum(COLUMNS, weights.device) for _ in inputs], format_of(scheme)
    for each, rows in zip(sums, inputs, strict=True):
        each.add(rows, rows)

    def levels():
        return Solver(Hessians.stacked(sums)).solve(weights, [format], weights.abs().amax((1, 2)))[0].levels

    with cuda_graphs(weights.device):
        replayed = levels()
    # The graph's arrays have other strides, for which cuBLAS may add in another order.
    assert (replayed == levels()).all(2).sum() >= 2 * ROWS - 2


@pytest.mark.parametrize(
    "encoding", [each for each in ENCODINGS.values() if not each.codec.grid(each.bits)], ids=lambda each: each.label
)
def test_fit_tries_the_schemes_without_data_as_their_codec_rounds(encoding):
    weights = torch.randn(3, 64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights[1, 5] = 0
    flat = from_array(weights.flatten(0, 1), "w")
    (encoded,) = encode([Module("w", {"weight": flat}, FLOAT, flat.shape, locate("w"))], encoding, "BF16")
    assert torch.equal(fp8_values(weights, encoding.block).flatten(0, 1), torch.from_numpy(encoded.values()))

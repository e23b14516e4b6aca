"""Trying a choice: the values that it gives a matrix, and the acceptance that an MTP head loses under it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from ckpt_surgeon.calibration.matrices import WEIGHTS_AT_A_TIME, Matrix, Projection, find_projections, watch
from ckpt_surgeon.calibration.solver import Format
from ckpt_surgeon.codecs.weights import encode
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.dtypes import FP8_MAX
from ckpt_surgeon.core.scheme import Block
from ckpt_surgeon.fitting.choices import Choice, Unit
from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.source import require_finite
from ckpt_surgeon.runtime.stream import Stream
from ckpt_surgeon.runtime.weights import Weights
from ckpt_surgeon.runtime.windows import Batch

# A changed head drafts among this many favourites of the source's, which spares nearly all of the LM head's work.
_CANDIDATES = 16


def trial_values(matrix: Matrix, rows: torch.Tensor, encodings: Sequence[Encoding], dtype: str) -> list[torch.Tensor]:
    """Any rows of a matrix as a build would round them to each encoding, for `fit`. Rows do not affect each other."""
    require_finite(rows, matrix.module.name)
    solved = [encoding for encoding in encodings if encoding.codec.grid(encoding.bits)]
    formats = [Format.of(encode([matrix.module], encoding, dtype)[0]) for encoding in solved]
    peaks, values = rows.abs().amax((1, 2)).float(), dict[Encoding, list[torch.Tensor]]()
    at_a_time = WEIGHTS_AT_A_TIME[rows.device.type] // rows[:, 0].numel() // len(encodings)
    for band in torch.split(rows, max(1, at_a_time), dim=1) if solved else ():
        for encoding, solution in zip(solved, matrix.solver.solve(band, formats, peaks, refines=False), strict=True):
            values.setdefault(encoding, []).append(solution.values())
    return [torch.cat(values.pop(each), 1) if each in solved else fp8_values(rows, each.block) for each in encodings]


def fp8_values(rows: torch.Tensor, block: Block) -> torch.Tensor:
    """A stack of weights as the FP8 codec rounds it, without data. The codec's numpy would keep a GPU waiting."""
    flat = rows.flatten(0, 1).float()
    height, width = block[0], block[1] or flat.shape[1]
    padded = torch.nn.functional.pad(flat, (0, -flat.shape[1] % width, 0, -len(flat) % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    peaks = blocks.abs().amax((1, 3), keepdim=True)
    scales = (peaks / torch.full_like(peaks, FP8_MAX)).clamp(min=torch.finfo(peaks.dtype).tiny)
    values = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return values.view(padded.shape)[: len(flat), : flat.shape[1]].reshape(rows.shape)


def lost_acceptance(
    model: Model,
    donors: Sequence[Model],
    units: Sequence[Unit],
    stream: Stream,
    lm_head: LmHead,
    batches: Sequence[Batch],
    probes: int,
) -> tuple[float, dict[str, list[float]]]:
    """The share of first drafts that the trunk accepts, and by unit what each choice loses of it.

    The stream has passed the last layer. Its first `probes` batches are measured on, and the others rounded on.
    """
    mtp_head, rows = model.mtp_head, lm_head.rows_in(model.arithmetic.band_logits)
    assert mtp_head
    donor_weights = [donor.mtp_head.weights for donor in donors if donor.mtp_head]

    def draft(batch: int) -> torch.Tensor:
        (states,) = mtp_head.states(stream, batch, batches[batch].ids, stream.lm_head_input(batch), 1)
        return states

    def drafted_states() -> Sequence[torch.Tensor]:
        return torch.split(torch.cat([draft(batch)[batches[batch].scored] for batch in range(probes)]), rows)

    def share_accepted() -> float:
        drafts = [_best_of(lm_head, *band) for band in zip(drafted_states(), candidates, strict=True)]
        return float((torch.cat(drafts) == wanted).double().mean())

    with mtp_head.weights.loaded(mtp_head.names):
        trunk = torch.cat([stream.lm_head_input(batch)[:, 1:][batches[batch].used[:, 1:]] for batch in range(probes)])
        wanted = torch.cat([lm_head.logits(band).argmax(-1) for band in torch.split(trunk, rows)])
        count = min(_CANDIDATES, len(lm_head.weight))
        candidates = [lm_head.logits(band).topk(count).indices for band in drafted_states()]
        acceptance = share_accepted()

        modules = {module.name: module for unit in units if unit.place.mtp for module in unit.modules}
        projections = find_projections(mtp_head.weights, mtp_head.names, modules)
        for batch in range(probes, len(batches)):
            watch(projections, batches[batch].used, partial(draft, batch))
        losses: dict[str, list[float]] = {}
        for unit in units:
            names = {module.name for module in unit.modules}
            own = [projection for projection in projections if projection.module.name in names]
            for choice in unit.choices if own else ():
                with _applied(choice, own, mtp_head.weights, donor_weights, model.checkpoint.dtype):
                    # A gain is chance, and counts as no loss.
                    losses.setdefault(unit.name, []).append(max(0.0, acceptance - share_accepted()))
    return acceptance, losses


def _best_of(lm_head: LmHead, states: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    """For each state, the token with the highest logit among its candidates."""
    logits = (lm_head.weight[candidates].float() @ states.float()[..., None])[..., 0]
    if lm_head.bias is not None:
        logits += lm_head.bias[candidates]
    return candidates.gather(1, logits.argmax(-1, keepdim=True))[:, 0]


@contextmanager
def _applied(
    choice: Choice, projections: Sequence[Projection], weights: Weights, donors: Sequence[Weights], dtype: str
) -> Iterator[None]:
    """Give a unit's projections the weights that they have under this choice, for the length of a block."""
    names = dict.fromkeys(member.parameter for projection in projections for member in projection.members)
    if choice.encoding:
        stacks = {name: torch.empty_like(weights.stack(name)) for name in names}
        for matrix in (matrix for projection in projections for matrix in projection.matrices()):
            for name in dict.fromkeys(member.parameter for member in matrix.members[0]):
                exact = weights.stack(name)[matrix.experts]
                stacks[name][matrix.experts] = trial_values(matrix, exact, [choice.encoding], dtype)[0]
    else:
        assert choice.donor is not None
        stacks = {name: donor_weight(donors[choice.donor], name) for name in names}
    parameters = {name: weights.network.get_parameter(name) for name in names}
    originals = {name: parameter.data for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        parameter.data = stacks.pop(name).view(parameter.shape)
    yield
    for name, parameter in parameters.items():
        parameter.data = originals[name]


def donor_weight(donor: Weights, name: str) -> torch.Tensor:
    with donor.loaded([name]):
        return donor.stack(name)

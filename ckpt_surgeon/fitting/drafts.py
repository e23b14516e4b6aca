"""The acceptance that an MTP head loses when one of its units is stored another way."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from ckpt_surgeon.calibration.matrices import Layer, find_layers, watch
from ckpt_surgeon.calibration.rounding import trial_values
from ckpt_surgeon.fitting.choices import Choice, Unit
from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.stream import Stream
from ckpt_surgeon.runtime.weights import Weights
from ckpt_surgeon.runtime.windows import Batch

# A changed head drafts among this many favourites of the source's, which spares nearly all of the LM head's work.
_CANDIDATES = 16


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
        layers = find_layers(mtp_head.weights, mtp_head.names, modules)
        for batch in range(probes, len(batches)):
            watch(layers, batches[batch].used, partial(draft, batch))
        losses: dict[str, list[float]] = {}
        for unit in units:
            names = {module.name for module in unit.modules}
            own = [layer for layer in layers if layer.module.name in names]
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
    choice: Choice, layers: Sequence[Layer], weights: Weights, donors: Sequence[Weights], dtype: str
) -> Iterator[None]:
    """Give a unit's layers the weights that they have under this choice, for the length of a block."""
    names = dict.fromkeys(member.parameter for layer in layers for member in layer.members)
    if choice.encoding:
        stacks = {name: torch.empty_like(weights.stack(name)) for name in names}
        for matrix in (matrix for layer in layers for matrix in layer.matrices()):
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

"""Scaling outliers back to their peers' sigma."""

from collections.abc import Sequence
from math import isfinite

from ckpt_surgeon.analysis import sigma
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import selectors
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError

_NUDGE = 1 + 2.0**-12


def rescale_conv1d(
    checkpoint: Checkpoint,
    *,
    threshold: float = sigma.THRESHOLD,
    target_sigma: float | None = None,
    layers: Sequence[int] | None = None,
    match: str | Sequence[str] | None = None,
    reference: Checkpoint | None = None,
) -> Checkpoint:
    """Scale the flagged conv1d weights, or those in `layers`, to their median, the reference's sigma or `target_sigma`.

    This repair is disputed; measure before you rely on it. `match` selects other modules.
    """
    return rescale(checkpoint, sigma.audit(checkpoint, match, threshold, reference), target_sigma, layers, reference)


def rescale(
    checkpoint: Checkpoint,
    audit: sigma.Audit,
    target_sigma: float | None,
    layers: Sequence[int] | None,
    reference: Checkpoint | None,
) -> Checkpoint:
    """Rescale what an audit has flagged, or the given layers."""
    if target_sigma is not None and not (isfinite(target_sigma) and target_sigma > 0):
        raise SurgeonError(f"`target_sigma` must be a positive number, not {target_sigma}.")
    # The MTP head numbers its layers from 0 too.
    numbered = [entry for entry in audit.entries if not entry.module.name.startswith("mtp.")] or audit.entries
    present = sorted({entry.layer for entry in numbered if entry.layer is not None})
    if layers is not None and not layers:
        raise SurgeonError("The list of layers is empty.")
    if unknown := sorted(set(layers or ()) - set(present)):
        raise SurgeonError(f"Layer {unknown[0]} has no such tensor. These have: {', '.join(map(str, present))}.")
    if layers is None:
        chosen = [entry for entry in audit.entries if entry.flagged]
    else:
        chosen = [entry for entry in numbered if entry.layer in layers]
    if not chosen:
        return checkpoint.with_note("No sigma is an outlier, so nothing is rescaled.")
    modules, factors = [], {}
    remarks = [remark for remark in audit.remarks if remark.severity == "warning"]
    for entry in chosen:
        module, factor, reached = _scaled_to(entry, target_sigma or entry.baseline)
        modules.append(module)
        before, after = _seven_digits(entry.sigma), _seven_digits(reached)
        factors[entry.name] = {"factor": factor, "sigma_before": before, "sigma_after": after}
        remarks.append(Remark.note(f"{entry.name}: sigma {entry.sigma:.4g} -> {reached:.4g} (x {factor:.4f})."))
    parameters: dict[str, object] = {
        "threshold": audit.threshold,
        "target_sigma": target_sigma,
        "layers": None if layers is None else sorted(layers),
        "reference": reference and reference.base.source.name,
        "factors": factors,
    }
    if audit.match:
        parameters["match"] = ",".join(selectors.listed(audit.match))
    if reference:
        checkpoint = checkpoint.with_source(reference)
    edited = checkpoint.edit("rescale_conv1d", put=modules, parameters=parameters)
    return edited.with_remarks(*remarks).with_note(sigma.DISPUTED)


def _scaled_to(entry: sigma.Measurement, target: float) -> tuple[Module, float, float]:
    """The rescaled module, the factor, and the sigma that it reaches.

    The factor is raised until the rounded result is at least the target. A result just under the median would lower
    the median, and a second audit could then flag another layer.
    """
    if not (entry.sigma and isfinite(target) and target):
        raise SurgeonError(f"{entry.name} cannot be scaled from sigma {entry.sigma:g} to {target:g}.")
    factor = _seven_digits(target / entry.sigma)
    for _ in range(100):
        module = weights.rescaled(entry.module, factor)
        if (reached := sigma.sigma_of(module)) >= target and isfinite(reached):
            return module, factor, reached
        factor = _seven_digits(factor * _NUDGE)
    raise SurgeonError(f"{entry.name}: its dtype cannot hold a sigma of {target:g}.")


def _seven_digits(number: float) -> float:
    """The number to seven digits, so that the manifest is the same on every machine."""
    return float(f"{number:.7g}")

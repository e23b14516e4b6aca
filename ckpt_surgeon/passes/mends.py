"""The mends of `repair` for the tokenizer, for values, for PEFT's wrappers, and for misplaced weights."""

import re
from collections.abc import Callable

import numpy as np

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.arrangement import Experts, Reading, expert_layers
from ckpt_surgeon.checks.check import check_small_files
from ckpt_surgeon.checks.losses import TensorComparison
from ckpt_surgeon.checks.magnitudes import fused_scale_sharers
from ckpt_surgeon.checks.norms import Shift, mtp_shift
from ckpt_surgeon.checks.twins import Twins, are_alike, turned_back
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.operations import Reciprocal, rewritten
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import adapter as peft
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.tokenizer import MAIN, Tokenizer, with_stop_ids
from ckpt_surgeon.passes.merge_lora import merge_own_adapter
from ckpt_surgeon.passes.modules import read_again, renamed

_SAMPLED_MODULES = 64
# The names under which loaders read an LM head. A torch Sequential around it adds a number.
_LM_HEAD = re.compile(r"((?:.*\.)?(?:lm_head(?:\.decoder)?|predictions\.decoder|embed_out|proj_out)|output)(?:\.0)*")


# The tokenizer


def mend_tokenizer(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    if "template-broken" in _fault_codes(checkpoint):
        checkpoint = _mend_templates(checkpoint, original)
    # Only a working template shows its stop token.
    faults = _fault_codes(checkpoint)
    if "stop-token-lost" in faults:
        checkpoint = _mend_stop_token(checkpoint)
    return _mend_truncation(checkpoint) if "tokenizer-truncates" in faults else checkpoint


def _fault_codes(checkpoint: Checkpoint) -> set[str]:
    return {finding.code for finding in check_small_files(checkpoint) if finding.severity != "note"}


def _mend_templates(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Replace each broken template with a working one of its name: the folder's own, or else the original's."""
    tokenizer, result = Tokenizer(checkpoint), checkpoint
    working: dict[str, tuple[Checkpoint, templates.Template]] = {}
    broken = []
    for owner in filter(None, (checkpoint, original)):
        for template in templates.templates_of(owner)[: limits.TEMPLATES]:
            if not templates.trial(template, tokenizer).syntax_error:
                working.setdefault(template.name, (owner, template))
            elif owner is checkpoint:
                broken.append(template)
    for old in (template for template in broken if template.name in working):
        owner, new = working[old.name]
        result = templates.with_template(result, old._replace(text=new.text)).with_source(owner)
        parameters = {"file": old.file, "source": owner.base.source.name, "from_file": new.file}
        result = result.edit("mend_template", parameters=parameters).with_warning(
            f"{old.file}: {old.title} is replaced with the one in {new.file} of {owner.label}. "
            "If the model was trained on yours, correct that by hand instead."
        )
    return result


def _mend_stop_token(checkpoint: Checkpoint) -> Checkpoint:
    tokenizer = Tokenizer(checkpoint)
    token = templates.turn_end(tokenizer)
    assert token
    mended = with_stop_ids(checkpoint, [tokenizer.ids[token]])
    return mended.edit("mend_stop_token", parameters={"token": token, "id": tokenizer.ids[token]})


def _mend_truncation(checkpoint: Checkpoint) -> Checkpoint:
    content = files.settings(checkpoint, MAIN)
    if not content:
        return checkpoint
    mended = files.with_settings(checkpoint, MAIN, content | {"truncation": None, "padding": None})
    return mended.edit("mend_truncation")


# Faults that show only in values


def mend_values(checkpoint: Checkpoint, findings: list[Finding]) -> tuple[Checkpoint, list[Finding]]:
    """The mended checkpoint, and the findings that remain."""
    remaining = list(findings)
    for code, mend in _MENDS.items():
        subjects = [subject for finding in findings if finding.code == code for subject in finding.subjects]
        if subjects and (mended := mend(checkpoint, subjects)):
            checkpoint, remaining = mended, [finding for finding in remaining if finding.code != code]
    return checkpoint, remaining


def _mend_trunk_norms(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    return checkpoint.edit("mend_norms", put=Shift([checkpoint.modules[name] for name in names], 1).undone())


def _mend_mtp_norms(checkpoint: Checkpoint, names: list[str]) -> Checkpoint | None:
    shift = mtp_shift(checkpoint, checkpoint.mtp_modules)
    return checkpoint.edit("mend_norms", put=shift.undone()) if shift else None


def _mend_tied_lm_head(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    if not (head := _LM_HEAD.fullmatch(names[0])):
        raise SurgeonError(
            f"{names[0]} seems to be a trained LM head, but loaders would not read it under that name. "
            "Name it as the architecture does with a 'rename' pass, or remove it with 'drop', and repair again."
        )
    if head[1] != names[0]:
        checkpoint = renamed(checkpoint, {names[0]: head[1]}, "mend_names", {})
    parameters = {"findings": ["tied-head-differs"]}
    return checkpoint.edit("mend_config", config=untied(checkpoint.config), parameters=parameters)


def _mend_inverted_scales(checkpoint: Checkpoint, tensor_names: list[str]) -> Checkpoint:
    mended: dict[str, Module] = {}
    for name, part in map(split_name, tensor_names):
        module = mended.get(name, checkpoint.modules[name])
        mended[name] = module.with_parts(**{part: rewritten(module.parts[part], Reciprocal())})
    # Whether fused modules share their scale could not be judged while it was inverted.
    return _mend_unshared_scales(checkpoint.edit("mend_inverted_scales", put=mended.values()), list(mended))


def _mend_unshared_scales(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    chosen = [module for name in names if not (module := checkpoint.modules[name]).flaw]
    shared = (matrix[0].scheme.codec.with_shared_scale(matrix) for matrix in fused_scale_sharers(chosen))
    changed = [module for matrix in shared for module in matrix if module is not checkpoint.modules[module.name]]
    if not changed:
        return checkpoint
    note = "To share a global scale, FP8 scales are rounded again, which moves those weights by about 3%."
    return checkpoint.edit("mend_unshared_scales", put=changed).with_note(note)


def _mend_zero_points(checkpoint: Checkpoint, names: list[str]) -> Checkpoint | None:
    """Correct the zero points. None if the true ones of some module cannot be told."""
    mended = []
    for module in checkpoint.modules.values():
        result = module if module.flaw else module.scheme.codec.with_true_zero_points(module)
        if result is None:
            return None
        if result is not module:
            mended.append(result)
    return checkpoint.edit("mend_zero_points", put=mended) if mended else checkpoint


_MENDS: dict[str, Callable[[Checkpoint, list[str]], Checkpoint | None]] = {
    # The head comes first, since it is judged beside the trunk as that was found.
    "mtp-norms-shifted": _mend_mtp_norms,
    "norms-shifted": _mend_trunk_norms,
    "tied-head-differs": _mend_tied_lm_head,
    "global-scale-inverted": _mend_inverted_scales,
    "global-scales-unshared": _mend_unshared_scales,
    "zero-point": _mend_zero_points,
}


# A model that was saved with PEFT's wrappers


def mend_adapter(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Merge the factors, unless merge_adapter() has added their product to the base layers already."""
    factors = [module for name, module in checkpoint.modules.items() if peft.parse(name).kind in peft.FACTORS]
    merged = merge_own_adapter(checkpoint)
    if not factors:
        return merged
    bare = merge_own_adapter(checkpoint.edit("drop_factors", drop=factors))
    if not _holds_product(bare, merged, original):
        return merged
    if not original:
        raise SurgeonError(
            f"The base layers of {checkpoint.label} seem to hold the adapter already, as after merge_adapter(). "
            "Its base shows whether they do: name that with --from."
        )
    return bare.with_note("The base layers hold the adapter already, so its factors are dropped.")


def _holds_product(bare: Checkpoint, merged: Checkpoint, original: Checkpoint | None) -> bool:
    """Whether the base layers hold the factors' product already. Without an original, noise may hide that."""
    pairs = ((module, merged.modules.get(name, module)) for name, module in bare.modules.items())
    adapted = [(old, new) for old, new in pairs if new.weight.operations() and weights.decodable(old)]
    # The base layers, less the original's, are projected onto what merging adds.
    overlap = squares = variance = 0.0
    for old, new in adapted[:_SAMPLED_MODULES]:
        base = weights.sample(old).astype(np.float64)
        product = weights.sample(new) - base
        twin = original.counterpart(old, bare) if original else None
        if twin and twin.shape == old.shape and weights.decodable(twin):
            base -= weights.sample(twin)
        overlap += (base * product).sum()
        squares += np.square(product).sum()
        variance += np.square(base * product).sum()
    is_once = squares / 2 < overlap and (original is not None or overlap < 1.5 * squares)
    return bool(is_once and overlap > 5 * variance**0.5)


# Trained values that are there, but not under the names and axes that loaders read


def rearrange_experts(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Store each layer's experts as loaders read them. Those that cannot be read with certainty stay."""
    twins = Twins(checkpoint, original) if original else None
    put: list[Module] = []
    drop: list[Module] = []
    for experts, are_right in expert_layers(checkpoint, original):
        reading = experts.reading_by_original(twins) if twins else None
        if not reading and not are_right:
            reading = experts.likely_reading()
        if reading and (reading != experts.usual_reading or not are_right) and (mended := _laid_out(experts, reading)):
            put += mended
            drop += experts.held
    return read_again(checkpoint.edit("mend_experts", put=put, drop=drop)) if put else checkpoint


def _laid_out(experts: Experts, reading: Reading) -> list[Module]:
    if experts.form and experts.form.layout == Layout.INTERLEAVED:
        return []
    singles = []
    for (number, leaf), module in experts.matrices(reading).items():
        place = module.place._replace(path=f"experts.*.{leaf}", expert=number)
        singles.append(module._replace(name=experts.names[leaf].replace("*", str(number)), place=place))
    can_stack = singles and not any(module.scheme.quantized for module in singles)
    return stacks.stacked(singles, experts.form) if experts.form and can_stack else singles


def rearrange_as_original(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Renames and transposes the modules that are the original's under another name, or with swapped axes."""
    comparison, twins, names = TensorComparison(checkpoint, original), Twins(checkpoint, original), {}
    for stray in comparison.added:
        section = stray.place.section
        lost = [m for m in comparison.lost if m.place.section == section and m.shape == stray.shape]
        alike = {twin.name for twin in twins.modules(section) if are_alike(stray, twin)} if lost else set()
        if len(meant := alike & {module.name for module in lost}) == 1:
            names[stray.name] = meant.pop()
    if names and len(set(names.values())) == len(names):
        changes = some([f"{old} to {new}" for old, new in names.items()])
        note = f"Renamed as in the original, with your values kept: {changes}."
        checkpoint = renamed(checkpoint, names, "mend_names", {}).with_note(note)
    if misnamed := TensorComparison(checkpoint, original).misnamed:
        put = [own._replace(parts={twin.weight_part: own.weight}) for own, twin in misnamed]
        checkpoint = read_again(checkpoint.edit("mend_names", put=put))
    if turned := turned_back(checkpoint, original):
        note = f"Transposed as in the original, with your values kept: {some([module.name for module in turned])}."
        checkpoint = checkpoint.edit("mend_axes", put=turned).with_note(note)
    return checkpoint

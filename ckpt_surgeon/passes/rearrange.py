"""Putting trained values that are there back under the names and axes that loaders read."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.arrangement import Experts, Reading, expert_layers
from ckpt_surgeon.checks.losses import TensorComparison
from ckpt_surgeon.checks.twins import Twins, are_alike, turned_back
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.passes.modules import read_again, renamed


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
        note = f"Renamed, with your values: {some([f'{old} to {new}' for old, new in names.items()])}."
        checkpoint = renamed(checkpoint, names, "mend_names", {}).with_note(note)
    if misnamed := TensorComparison(checkpoint, original).misnamed:
        put = [own._replace(parts={twin.weight_part: own.weight}) for own, twin in misnamed]
        checkpoint = read_again(checkpoint.edit("mend_names", put=put))
    if turned := turned_back(checkpoint, original):
        note = f"Transposed, with your values: {some([module.name for module in turned])}."
        checkpoint = checkpoint.edit("mend_axes", put=turned).with_note(note)
    return checkpoint

"""Putting trained values that are there back under the names and axes that loaders read."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.arrangement import Experts, Reading, expert_layers
from ckpt_surgeon.checks.losses import TensorComparison
from ckpt_surgeon.checks.twins import RELATED_COSINE, Twins, cosine
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import concatenated, transposed
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.dialects.assembly import assemble
from ckpt_surgeon.passes.modules import renamed


def read_again(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as it would be opened now.

    After a change of names or config, the config may describe modules that it did not match before.
    """
    return checkpoint.changed(modules=assemble(checkpoint.tensors, checkpoint.config, checkpoint.quantization_copies))


def rearrange_experts(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Layers whose experts cannot be read with certainty stay as they are."""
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
        section = stray.place.mtp, stray.place.layer
        lost = [m for m in comparison.lost if (m.place.mtp, m.place.layer) == section and m.shape == stray.shape]
        alike = {twin.name for twin in twins.modules(section) if _are_alike(stray, twin)} if lost else set()
        if len(meant := alike & {module.name for module in lost}) == 1:
            names[stray.name] = meant.pop()
    if names and len(set(names.values())) == len(names):
        checkpoint = renamed(checkpoint, names, "mend_names", {})
    pairs = ((module, original.counterpart(module, checkpoint)) for module in checkpoint.modules.values())
    turned = [new for module, twin in pairs if twin and (new := _turned_like(module, twin))]
    return checkpoint.edit("mend_axes", put=turned) if turned else checkpoint


def _are_alike(module: Module, twin: Module) -> bool:
    if module.shape != twin.shape or not weights.decodable(module) or not weights.decodable(twin):
        return False
    own, theirs = weights.sample(module), weights.sample(twin)
    # Any two norms point the same way, unless their means are taken out.
    return cosine(own - own.mean(), theirs - theirs.mean()) >= RELATED_COSINE


def _turned_like(module: Module, twin: Module) -> Module | None:
    """The module with its last two axes swapped, if that and only that makes it like the twin."""
    if module.scheme.quantized or twin.scheme.quantized or len(module.shape) < 2:
        return None
    if (*module.shape[:-2], *module.shape[:-3:-1]) != twin.shape:
        return None
    is_square = module.shape == twin.shape
    if not module.parameters or (is_square and (not module.is_stack or _are_alike(module, twin))):
        return None
    weight, height = module.weight, module.shape[-2]
    matrices = [transposed(weight.sliced(start, start + height)) for start in range(0, weight.height, height)]
    parts = {**module.parts, module.weight_part: concatenated(matrices, twin.shape)}
    turned = module._replace(
        parts=parts, shape=twin.shape, place=module.place._replace(layout=twin.place.layout), flaw=None
    )
    return turned if _are_alike(turned, twin) else None

"""FP8 for the layers that every token passes through."""

from collections.abc import Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.fp8 import FP8_BLOCK, FP8_CHANNEL
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.engines.advice import objections_to
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.passes.encoding import Encoded
from ckpt_surgeon.passes.vetting import counterpart, vetted


def fp8_dense(
    checkpoint: Checkpoint,
    donor: Checkpoint | None = None,
    *,
    attention: bool = True,
    shared_experts: bool = True,
    allow_different_model: bool = False,
) -> Checkpoint:
    """Make attention, linear attention and shared experts FP8, and the recurrent gates 16-bit.

    An FP8 donor's modules are taken bit for bit. Those of a 16-bit donor, or without a donor those that the
    checkpoint holds in 16 bits, are quantized here.
    """
    if not (isinstance(attention, bool) and isinstance(shared_experts, bool)):
        # `hybrid` takes "keep" for these, which would count as true here.
        raise SurgeonError("fp8_dense takes True or False for attention and shared_experts.")
    wanted = {roles.ATTENTION: attention, roles.LINEAR_ATTENTION: attention, roles.SHARED: shared_experts}
    trunk = [module for module in checkpoint.modules.values() if not module.place.mtp]
    dense = [module for module in trunk if wanted.get(module.role) and (module.is_matrix or module.flaw)]
    gates = [module for module in trunk if module.role == roles.RECURRENT_GATE]
    # A few of vLLM's loaders reorder a layer's rows, and can do that only to one scale a row.
    without_blocks = objections_to(_in_16_bits(dense), FP8_BLOCK, checkpoint, unless_verified=True)
    doubted = [module for module in dense if module.group in without_blocks]
    objections = objections_to(doubted, FP8_CHANNEL, checkpoint, unless_verified=True)
    checkpoint = checkpoint.with_remarks(*_left_alone(doubted, objections))
    dense = [module for module in dense if module.group not in without_blocks]
    by_rows = Encoded(stacks.split(m for m in doubted if m.group not in objections), FP8_CHANNEL, checkpoint.dtype)
    taken: list[Module] = []
    if donor:
        checkpoint = vetted(checkpoint, donor, allow_different_model)
        taken, plain, remarks = _from_donor(dense, donor)
        checkpoint = checkpoint.with_remarks(*remarks)
    else:
        plain = _in_16_bits(dense)
        for text in sorted({f"{m.role} stays {m.label}" for m in dense if m.scheme.codec.is_packed}):
            checkpoint = checkpoint.with_remarks(Remark.note(f"{text}, since there is no `donor` to take FP8 from."))
    for gate in gates:
        twin = counterpart(gate, donor) if donor and attention else gate
        if twin is not gate or gate.scheme.quantized:
            taken.append(weights.as_floats(twin, checkpoint.dtype))
    encoded = Encoded(stacks.split(plain), FP8_BLOCK, checkpoint.dtype)
    if ragged := [m.name for m in taken if m.scheme.in_blocks and m.shape[1] % m.scheme.block[1]]:
        checkpoint = checkpoint.with_remarks(
            Remark.warning(f"{some(ragged, 2)}: the donor's blocks are ragged, which engines may refuse.")
        )
    parameters = {"donor": donor and donor.base.source.name, "attention": attention, "shared_experts": shared_experts}
    put = taken + encoded.modules + by_rows.modules
    edited = checkpoint.edit("fp8_dense", put=put, parameters=parameters | by_rows.parameters | encoded.parameters)
    return unify(edited.with_remarks(*encoded.remarks, *by_rows.remarks))


def _left_alone(modules: list[Module], objections: dict[object, str]) -> Iterator[Remark]:
    if paths := list(dict.fromkeys(module.place.path for module in modules if module.group in objections)):
        reasons = "; ".join(dict.fromkeys(objections.values()))
        yield Remark.note(f"Left in 16 bits: {some(paths, 4)}, since {reasons}.")


def _from_donor(dense: list[Module], donor: Checkpoint) -> tuple[list[Module], list[Module], list[Remark]]:
    """What is taken as it is, what is yet to be quantized, and a note on what a mixed donor has in neither form."""
    twins = [counterpart(module, donor) for module in dense]
    others = {twin.name: twin for twin in twins if twin.scheme.quantized and twin.scheme.codec != FP8_BLOCK.codec}
    if not any(twin.scheme.codec == FP8_BLOCK.codec for twin in twins):
        if wrong := next(iter(others.values()), None):
            raise SurgeonError(f"{donor.label} is no FP8 or 16-bit donor: {wrong.name} is {wrong.label}.")
        return [], twins, []
    # An FP8 release that leaves some of these layers in 16 bits does so on purpose.
    taken = [twin for twin in twins if twin.name not in others]
    own = [module for module in dense if module.name in others]
    kinds = dict.fromkeys(f"{twin.role} in {twin.label}" for twin in others.values())
    return taken, _in_16_bits(own), [Remark.note(f"The donor has {kind}, so the base's is used.") for kind in kinds]


def _in_16_bits(modules: list[Module]) -> list[Module]:
    return [m for group in fused_groups(modules) if not any(m.scheme.quantized for m in group) for m in group]

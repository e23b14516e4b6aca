"""The hybrid and its steps: INT4 experts, FP8 dense layers and a quantized LM head. `mtp.py` has the MTP head."""

from itertools import accumulate
from typing import Literal, get_args

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.fp8 import FP8_BLOCK, FP8_CHANNEL
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import IntegerName
from ckpt_surgeon.core.text import NO_TEXT, Calibration, Texts
from ckpt_surgeon.dialects.integer import AutoRound
from ckpt_surgeon.dialects.layout import dialect_of, to_compressed, unify
from ckpt_surgeon.engines.advice import objection_to, objections_to
from ckpt_surgeon.engines.rule import largest_group_size
from ckpt_surgeon.errors import SurgeonError, require_choice
from ckpt_surgeon.passes.mtp import can_graft, drop_mtp, graft_mtp, why_mtp_head_is_unusable
from ckpt_surgeon.passes.quantize import Encoded, calibration_of, quantize, text_for
from ckpt_surgeon.passes.rescale_conv1d import rescale_conv1d
from ckpt_surgeon.passes.vetting import counterpart, vetted

DenseChoice = Literal["fp8", "keep"]
LmHeadChoice = Literal["fp8", "int4", "keep"]
MtpChoice = Literal["auto", "fp8", "none"]
Layout = Literal["compressed-tensors", "patched-vllm"]


def hybrid(
    checkpoint: Checkpoint,
    donor: Checkpoint | None = None,
    *,
    attention: DenseChoice = "fp8",
    shared_experts: DenseChoice = "fp8",
    lm_head: LmHeadChoice = "fp8",
    mtp: MtpChoice = "auto",
    fix_sigma: bool = False,
    layout: Layout = "compressed-tensors",
    allow_different_model: bool = False,
    quantize_experts: bool = False,
    experts: IntegerName = "int4",
    calibration: Texts | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
) -> Checkpoint:
    """What `ckpt-surgeon hybrid` builds from an INT4 checkpoint and, optionally, an FP8 or 16-bit donor.

    With `quantize_experts`, the checkpoint is a 16-bit model whose experts are rounded here, to the scheme `experts`.
    Another scheme than int4 implies that, as does a `calibration` text, which serves for all integers.
    """
    require_choice(experts, get_args(IntegerName))
    require_choice(attention, get_args(DenseChoice))
    require_choice(shared_experts, get_args(DenseChoice))
    require_choice(lm_head, get_args(LmHeadChoice))
    require_choice(mtp, get_args(MtpChoice))
    require_choice(layout, get_args(Layout))
    if not checkpoint.config:
        raise SurgeonError(f"{checkpoint.label} has no {checkpoint.base.config_name}, which a hybrid needs.")
    data = calibration_of(text_for(experts, calibration), calibration_tokens, device)
    patched = layout == "patched-vllm"
    rounds_experts = _rounds_experts(checkpoint, quantize_experts or experts != "int4", data, patched)
    result = vetted(checkpoint, donor, allow_different_model) if donor else checkpoint
    result, mtp_source = _choose_mtp_head(result.changed(must_be_whole=True), donor, mtp)
    if rounds_experts:
        result = _with_rounded_experts(result, experts, data)
        if donor:
            # A donor's layers would be no more exact than the model's own, and would undo a light fine-tune.
            result = result.with_note("A 16-bit model takes nothing from a donor but an MTP head.")
            donor = None
    else:
        result = _in_patched_layout(result) if patched else int4_experts(result)
    result = fp8_dense(result, donor, attention=attention == "fp8", shared_experts=shared_experts == "fp8")
    if lm_head != "keep" and not patched:
        result = quantized_lm_head(result, donor, lm_head, bool(mtp_source or result.mtp_modules), calibration=data)
    if data and not result.calibration:
        raise SurgeonError(
            f"Nothing is left for `calibration`: the experts of {checkpoint.label} are quantized already, "
            "and no LM head is rounded to INT4 here."
        )
    if mtp_source or (result.mtp_modules and can_graft(result)):
        result = graft_mtp(result, mtp_source)
    mtp_is_16_bit = not mtp_source.is_quantized if mtp_source else rounds_experts and not checkpoint.is_quantized
    if mtp == "fp8" and result.mtp_modules and mtp_is_16_bit and not patched:
        result = quantize(result, "mtp", "fp8-block")
    elif mtp == "fp8" and result.mtp_modules and not mtp_source:
        result = result.with_note("No donor has an MTP head, so the base keeps its own.")
    if fix_sigma and not any(module.role == roles.CONV1D for module in result.modules.values()):
        return result.with_note("This model has no conv1d weights, so there is no sigma to fix.")
    return rescale_conv1d(result) if fix_sigma else result


def _rounds_experts(checkpoint: Checkpoint, asked: bool, data: Calibration | None, patched: bool) -> bool:
    """Whether the experts are to be rounded here. Refuses options that do not fit the way they are stored."""
    done = [module for module in experts_or_mlp(checkpoint) if module.scheme.quantized]
    if asked and done:
        raise SurgeonError(f"{checkpoint.label} is no 16-bit model: {done[0].name} is {done[0].label} already.")
    if done or not (asked or data):
        quantized_experts(checkpoint)  # only for its refusal of experts that are not packed
        return False
    if patched:
        raise SurgeonError("`layout=patched-vllm` needs an AutoRound release, and cannot be built from a 16-bit model.")
    return True


def _with_rounded_experts(checkpoint: Checkpoint, scheme: IntegerName, data: Calibration | None) -> Checkpoint:
    experts = experts_or_mlp(checkpoint)
    group_size = largest_group_size({module.shape[-1] for module in stacks.split(experts) if module.shape}) or -1
    text, tokens, device, _ = data or Calibration((NO_TEXT,))
    role = experts[0].role
    result = quantize(
        checkpoint, role, scheme, group_size=group_size, calibration=text, calibration_tokens=tokens, device=device
    )
    if data or ENCODINGS[scheme].bits != 4:  # Below 4 bits `quantize` has warned, and above them little is lost.
        return result
    layers = "experts" if role == roles.EXPERTS else f"{role} layers"
    return result.with_warning(
        f"The {layers} are rounded without data. `calibration=self` needs no text, and is far more exact."
    )


def _choose_mtp_head(
    base: Checkpoint, donor: Checkpoint | None, mtp: MtpChoice
) -> tuple[Checkpoint, Checkpoint | None]:
    """The base without a head that is not wanted, and the checkpoint to take another from."""
    if mtp == "none":
        return drop_mtp(base), None
    problem = why_mtp_head_is_unusable(base, base.mtp_modules) if base.mtp_modules else None
    wants_another = mtp == "fp8" or problem or not base.mtp_modules
    if wants_another and donor and donor.mtp_modules and can_graft(base):
        if problem:
            base = base.with_warning(f"The base's MTP head is unusable ({problem}), so the donor's is taken.")
        return drop_mtp(base) if base.mtp_modules else base, donor
    if problem:
        raise SurgeonError(
            f"The MTP head of {base.label} is unusable: {problem}. Give a donor that has one, or `mtp=none`."
        )
    if not base.mtp_modules and (without := drop_mtp(base)) is not base:
        warning = "No source has an MTP head, so the config no longer declares one. See 'add-mtp'."
        return without.with_warning(warning), None
    return base, None


def _in_patched_layout(checkpoint: Checkpoint) -> Checkpoint:
    if not isinstance(dialect := dialect_of(checkpoint), AutoRound):
        raise SurgeonError(
            f"The patched-vllm layout needs an AutoRound base; the config of {checkpoint.label} is {dialect.name}."
        )
    patched = checkpoint.edit("patched_vllm_layout").changed(patched_layout=True)
    return patched.with_remarks(
        Remark.warning("This layout runs only on the community's patched vLLM. Stock engines cannot run it."),
        Remark.note("The LM head stays as it is, since the patched image quantizes it at run time."),
    )


def experts_or_mlp(checkpoint: Checkpoint) -> list[Module]:
    """The trunk's routed experts, or the MLP of a dense model. A model like Mamba has only its recurrent blocks."""
    unplaced = checkpoint.unplaced_bytes
    for role in (roles.EXPERTS, roles.MLP, roles.LINEAR_ATTENTION):
        modules = [module for module in checkpoint.trunk_modules if module.role == role]
        if any(total > unplaced for total in accumulate(module.nbytes for module in modules)):
            return modules
    kind = checkpoint.config.get("model_type", "unknown")
    raise SurgeonError(
        checkpoint.unplaced_cause() or f"{checkpoint.label} ({kind!s:.60}) has no experts and no MLP to make INT4."
    )


def quantized_experts(checkpoint: Checkpoint) -> list[Module]:
    """The quantized modules among the experts. Refuses a checkpoint in which none is packed."""
    experts = experts_or_mlp(checkpoint)
    if not any(module.scheme.codec.is_packed for module in experts):
        raise SurgeonError(
            f"{checkpoint.label} has no INT4 experts, and no NVFP4 ones: {experts[0].name} is {experts[0].label}. "
            "If the sources are not swapped, 'ckpt-surgeon hybrid --bf16' can make them INT4."
        )
    return [module for module in experts if module.scheme.quantized]


def int4_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Repack the routed experts (in a dense model, the MLP) for compressed-tensors, with no code changed.

    A config has one dialect, so other quantized modules are repacked too, and recurrent gates and `mtp.fc` are decoded.
    """
    experts, converted = quantized_experts(checkpoint), to_compressed(checkpoint)
    touched = {name for name, module in converted.modules.items() if module is not checkpoint.modules.get(name)}
    touched.update(module.name for module in experts)
    return converted.edit("int4_experts", put=[module for name, module in converted.modules.items() if name in touched])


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
    trunk = checkpoint.trunk_modules
    dense = [module for module in trunk if wanted.get(module.role) and (module.is_matrix or module.flaw)]
    gates = [module for module in trunk if module.role == roles.RECURRENT_GATE]
    if donor:
        checkpoint = vetted(checkpoint, donor, allow_different_model)
    # A few of vLLM's loaders reorder a layer's rows, and can do that only to one scale a row. Others take neither.
    to_replace = [module for module in dense if weights.decodable(module)] if donor else _in_16_bits(dense)
    against_blocks = objections_to(to_replace, FP8_BLOCK, checkpoint, unless_verified=True)
    without_blocks = [_unrounded(module, donor, checkpoint) for module in dense if module.group in against_blocks]
    against_rows = objections_to(without_blocks, FP8_CHANNEL, checkpoint, unless_verified=True)
    if paths := list(dict.fromkeys(m.place.path for m in without_blocks if m.group in against_rows)):
        reasons = "; ".join(dict.fromkeys(against_rows.values()))
        checkpoint = checkpoint.with_note(f"Left in 16 bits: {some(paths, 4)}, since {reasons}.")
    in_rows = [module for module in without_blocks if module.group not in against_rows]
    by_rows = Encoded(stacks.split(in_rows), FP8_CHANNEL, checkpoint.dtype)
    dense, taken = [module for module in dense if module.group not in against_blocks], list[Module]()
    if donor:
        taken, plain, remarks = _from_donor(dense, donor)
        checkpoint = checkpoint.with_remarks(*remarks)
    else:
        plain = _in_16_bits(dense)
        packed = [module for module in dense if module.scheme.codec.is_packed and checkpoint.original.is_quantized]
        for text in sorted({f"{m.role} stays {m.label}" for m in packed}):
            checkpoint = checkpoint.with_note(f"{text}, since there is no `donor` to take FP8 from.")
    taken += [m for m in without_blocks if m.group in against_rows and m is not checkpoint.modules[m.name]]
    for gate in gates:
        twin = counterpart(gate, donor) if donor and attention else gate
        if twin is not gate or gate.scheme.quantized:
            taken.append(weights.as_floats(twin, checkpoint.dtype))
    encoded = Encoded(stacks.split(plain), FP8_BLOCK, checkpoint.dtype)
    if ragged := [m.name for m in taken if m.scheme.in_blocks and m.shape[1] % m.scheme.block[1]]:
        warning = (
            f"{some(ragged, 2)}: in the donor, the last block of each row is incomplete, which engines may refuse."
        )
        checkpoint = checkpoint.with_warning(warning)
    parameters = {"donor": donor and donor.base.source.name, "attention": attention, "shared_experts": shared_experts}
    put = taken + encoded.modules + by_rows.modules
    edited = checkpoint.edit("fp8_dense", put=put, parameters=parameters | by_rows.parameters | encoded.parameters)
    return unify(edited.with_remarks(*encoded.remarks, *by_rows.remarks))


def _unrounded(module: Module, donor: Checkpoint | None, checkpoint: Checkpoint) -> Module:
    """The module, or if it is quantized the donor's in 16 bits, which has the closer values."""
    if donor and module.scheme.quantized:
        return weights.as_floats(counterpart(module, donor), checkpoint.dtype)
    return module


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


def fp8_lm_head(
    checkpoint: Checkpoint, donor: Checkpoint | None = None, *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the donor's FP8 head where it has one, or else quantize the checkpoint's.

    A tied head is left alone, and so is one that the engine would not load.
    """
    return quantized_lm_head(checkpoint, donor, "fp8", bool(checkpoint.mtp_modules), allow_different_model)


def quantized_lm_head(
    checkpoint: Checkpoint,
    donor: Checkpoint | None,
    kind: Literal["fp8", "int4"],
    drafts: bool,
    allow_different_model: bool = False,
    calibration: Calibration | None = None,
) -> Checkpoint:
    """Quantize the LM head, or take the donor's. `drafts` says whether the result will have an MTP head."""
    head = checkpoint.lm_head
    if checkpoint.is_tied or head is None:
        why = "is tied to the embedding" if checkpoint.is_tied else "was not found"
        return checkpoint.with_note(f"The LM head {why}, and is left alone.")
    encoding = FP8_CHANNEL if kind == "fp8" else _int4_for(head)
    # Some MTP heads need the LM head in 16 bits.
    if objection := objection_to([head], encoding, checkpoint, drafts, unless_verified=not head.scheme.quantized):
        return checkpoint.with_note(f"The LM head stays {head.label}: {objection}.")

    parameters: dict[str, object] = {"donor": None}
    if donor and _has_better_lm_head(donor, head, encoding):
        checkpoint, head = vetted(checkpoint, donor, allow_different_model), counterpart(head, donor)
        parameters = {"donor": donor.base.source.name}
    elif head.scheme.label == encoding.label:
        return checkpoint
    elif _is_no_larger(head, encoding):
        text = f"The LM head stays {head.label}: {encoding.label} would save no bytes and add no precision."
        return checkpoint.with_note(text)
    if head.scheme.label != encoding.label:
        calibration = calibration if kind == "int4" else None
        encoded = Encoded([head], encoding, checkpoint.dtype, calibrated=bool(calibration))
        checkpoint, head = checkpoint.with_calibration(calibration).with_remarks(*encoded.remarks), encoded.modules[0]
        parameters |= encoded.parameters
    edited = checkpoint.edit(f"{kind}_lm_head", put=[head], config=untied(checkpoint.config), parameters=parameters)
    return unify(edited)


def _int4_for(head: Module) -> Encoding:
    """INT4 for an LM head, in the largest groups that divide its rows."""
    columns = head.shape[-1] if head.shape else 0
    return ENCODINGS["int4"]._replace(block=(1, largest_group_size([columns])))


def _has_better_lm_head(donor: Checkpoint, head: Module, encoding: Encoding) -> bool:
    """Whether the donor's LM head is in this encoding already, or is in 16 bits where ours is not."""
    offered = None if donor.is_tied else donor.lm_head
    if offered is None:
        return False
    if offered.scheme.label == encoding.label:
        return True
    # A tuned INT4 head is better than one that is rounded here.
    is_as_small = head.scheme.codec.is_packed and head.scheme.bits == encoding.bits == 4
    return head.scheme.quantized and not offered.scheme.quantized and not is_as_small


def _is_no_larger(head: Module, encoding: Encoding) -> bool:
    """Whether the head is as small already. FP8 is rounded again all the same, to the form that engines run."""
    scheme = head.scheme
    return scheme.quantized and scheme.codec != FP8_CHANNEL.codec and scheme.bits <= encoding.bits

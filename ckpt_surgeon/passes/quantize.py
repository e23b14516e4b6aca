"""Quantizing or decoding the modules that the user selects, and the rounding of fused groups that `hybrid` shares."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.codecs.weights import sampled_error
from ckpt_surgeon.core import roles, selectors, stacks
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import CHANNEL, SchemeName, has_whole_blocks
from ckpt_surgeon.core.text import NO_TEXT, OWN_TEXT, Calibration, Texts
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.engines.advice import objections_to
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.passes.modules import selected_groups, with_stacked_experts
from ckpt_surgeon.passes.quantize_ngram_table import with_selected_table
from ckpt_surgeon.texts.files import locations_of

# Below this, rounding without data ruins a model.
FEWEST_BITS_WITHOUT_DATA = 4


def quantize(
    checkpoint: Checkpoint,
    select: str | Sequence[str],
    scheme: SchemeName,
    *,
    group_size: int = 128,
    untie: bool = False,
    calibration: Texts | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
    weights_only: bool = False,
) -> Checkpoint:
    """Round the selected linear layers, or decode them with `bf16`.

    The selection widens to whole fused groups. Routers, recurrent gates and `mtp.fc` are never quantized, and a
    tied LM head only with `untie`. A `group_size` of -1 is one group a row.

    With a `calibration` text, the layers are rounded with error feedback when the checkpoint is saved, and NVFP4
    gets scales for 4-bit activations unless `weights_only`. Below 4 bits that text is by default the model's own, and
    "none" rounds without data.
    """
    wanted = _encoding(scheme, group_size)
    data = calibration_of(text_for(scheme, calibration), calibration_tokens, device)
    if data and not (wanted and wanted.codec.grid(wanted.bits)):
        names = [name for name, encoding in ENCODINGS.items() if encoding.codec.grid(encoding.bits)]
        raise SurgeonError(f"`calibration` goes with {', '.join(names[:-1])} or {names[-1]}, not with {scheme}.")
    if weights_only and scheme != "nvfp4":
        raise SurgeonError(f"`weights_only` goes with nvfp4, not with {scheme}.")
    parameters: dict[str, object] = {"select": selectors.listed(select), "scheme": scheme}
    if wanted and wanted.codec.is_integer:
        parameters["group_size"] = group_size
    if data:
        parameters |= {"calibrated": True, "weights_only": weights_only}
    chosen, remarks = selected_groups(checkpoint, select)
    if (with_table := with_selected_table(checkpoint, chosen, scheme)) is not checkpoint:
        if data:
            with_table = with_table.with_note("`calibration` does not apply to the n-gram table.")
        checkpoint, chosen = with_table, [module for module in chosen if not module.place.is_ple_table]
        if not any(_would_change(module, wanted) for module in chosen):
            return checkpoint
    if wanted is None:
        quantized = [module for module in chosen if _would_change(module, None)]
        if not quantized:
            raise SurgeonError("None of the selected modules is quantized, so there is nothing to decode.")
        put, drop = with_stacked_experts(checkpoint, [weights.as_floats(module, "BF16") for module in quantized])
        return checkpoint.edit("quantize", put=put, drop=drop, parameters=parameters).with_remarks(*remarks)

    eligible, left = _eligible(chosen, checkpoint, wanted, untie, _named_modules(chosen, select))
    heads = [module for module in eligible if module.role == roles.LM_HEAD]
    linear = stacks.split([module for module in eligible if module.role != roles.LM_HEAD])
    layers = Encoded(linear, wanted, checkpoint.dtype, bool(data), not weights_only)
    head = Encoded(heads, per_channel(wanted), checkpoint.dtype, bool(data), not weights_only)
    put = layers.modules + head.modules
    if heads and per_channel(wanted) != wanted:
        remarks.append(Remark.detail("The LM head is FP8 per channel, since vLLM cannot load one in blocks."))
    if any(module.scheme.activations == "static" for module in put):
        remarks.append(Remark.note("Activations get scales for 4 bits too. `weights_only` leaves them in 16 bits."))
    if not data and wanted.bits < FEWEST_BITS_WITHOUT_DATA:
        remarks.append(Remark.warning(f"{wanted.label} without data ruins most models. Score the result with 'eval'."))
    if again := [module.name for module in eligible if module.scheme.quantized]:
        remarks.append(Remark.warning(f"{some(again, 2)}: quantized a second time, which adds to the first error."))
    parameters["relative_error"] = layers.errors | head.errors
    drop, config = [module for module in eligible if module.is_stack], untied(checkpoint.config) if heads else None
    checkpoint = checkpoint.with_calibration(data)
    edited = checkpoint.edit("quantize", put=put, drop=drop, config=config, parameters=parameters)
    return unify(edited.with_remarks(*left, *remarks, *layers.remarks, *head.remarks))


def _encoding(scheme: str, group_size: int) -> Encoding | None:
    """The encoding that a scheme's name stands for. None for `bf16`, which decodes."""
    if group_size != -1 and (group_size < 8 or group_size % 8):
        raise SurgeonError(f"The group size must be a multiple of 8, or -1 for whole rows, not {group_size}.")
    known = get_args(SchemeName)
    if scheme not in known:
        raise SurgeonError(f"'{scheme}' is no scheme.{suggestion(str(scheme), known)} Choose from {', '.join(known)}.")
    encoding = ENCODINGS.get(scheme)
    if encoding and encoding.codec.is_integer:
        if group_size % 16 and group_size > 0 and encoding.bits not in (4, 8):
            raise SurgeonError(f"vLLM runs {scheme} only in groups that are a multiple of 16, and not of {group_size}.")
        return encoding._replace(block=(1, max(0, group_size)))
    if group_size != 128:
        raise SurgeonError(f"A group size goes with the integer schemes, not with {scheme}.")
    return encoding


def _would_change(module: Module, wanted: Encoding | None) -> bool:
    if wanted is None:
        is_buffer = module.role == roles.BUFFER or module.is_integer_buffer
        return module.scheme.quantized and not is_buffer and not module.place.is_ple_table
    return module.role in (*roles.PROJECTIONS, roles.LM_HEAD) and module.scheme.label != wanted.label


def _named_modules(chosen: list[Module], select: str | Sequence[str]) -> set[str]:
    """The modules of unknown role that a selector asks for. `*` or a range of layers asks for none."""
    unknown = [module for module in chosen if module.role == roles.UNKNOWN]
    return {
        module.name
        for selector in selectors.listed(select)
        if not selector.startswith("!")
        for module in selectors.matching(unknown, selector)
        if any(word == roles.UNKNOWN or word in module.place.path for word in re.findall("[A-Za-z]+", selector))
    }


def _eligible(
    chosen: list[Module], checkpoint: Checkpoint, wanted: Encoding, untie: bool, named: set[str]
) -> tuple[list[Module], list[Remark]]:
    """The modules that may be quantized, and a note on the kinds that may not."""
    eligible, left_alone = [], []
    linear = [module for module in chosen if module.role in roles.PROJECTIONS or module.name in named]
    objections = objections_to(linear, wanted, checkpoint)
    objections |= objections_to((m for m in chosen if m.role == roles.LM_HEAD), per_channel(wanted), checkpoint)
    for module in chosen:
        if module.is_lm_head and checkpoint.is_tied and not untie:
            left_alone.append("the LM head, which is tied to the embedding (`untie` stores a quantized copy)")
        elif module.holds_ngram_rows and not wanted.codec.is_integer:
            left_alone.append(f"the n-gram table, which is {module.label} already")
        elif module.holds_ngram_rows:
            left_alone.append(f"the n-gram table, which is {module.label} and can become only FP8 or NVFP4")
        elif not module.is_lm_head and module.role not in roles.PROJECTIONS and module.name not in named:
            hint = " (unless a selector names it)" if module.role == roles.UNKNOWN else ""
            left_alone.append(module.place.title + hint)
        elif module.has_known_shape and not module.is_matrix and not module.is_stack:
            left_alone.append(f"{module.place.title} that is no linear layer")
        elif module.scheme.label == wanted.label:
            left_alone.append(f"layers that are {wanted.label} already")
        elif module.group in objections:
            left_alone.append(f"{module.place.fused or module.role} ({objections[module.group]})")
        else:
            eligible.append(module)
    kinds = ", ".join(dict.fromkeys(left_alone))
    if not eligible:
        raise SurgeonError(f"Nothing in the selection can be quantized. It holds only {kinds}.")
    return eligible, [Remark.note(f"Left alone: {kinds}.")] if kinds else []


class Encoded:
    """Encodes whole fused groups. It holds the new modules, and what to tell the user and the manifest about them."""

    def __init__(
        self,
        modules: Iterable[Module],
        encoding: Encoding,
        dtype: str,
        calibrated: bool = False,
        input_scales: bool = True,
    ) -> None:
        self.modules: list[Module] = []
        by_role: dict[str, list[tuple[Module, Module]]] = {}
        ragged: list[str] = []
        for group in fused_groups(modules):
            if calibrated:
                self.modules += weights.encode_later(group, encoding, dtype, input_scales)
                continue
            # vLLM quantizes activations in whole blocks, and cannot fuse parts that end inside one.
            fits = encoding.block[0] == 1 or all(has_whole_blocks(module.shape, encoding.block) for module in group)
            if not fits:
                ragged += [module.name for module in group]
            encoded = weights.encode(group, encoding if fits else per_channel(encoding), dtype)
            self.modules += encoded
            by_role.setdefault(group[0].place.title, []).extend(zip(group, encoded, strict=True))
        self.errors = {role: sampled_error(pairs) for role, pairs in by_role.items()}
        self.remarks = []
        for role, pairs in by_role.items():
            labels = " and ".join(sorted({new.label for _, new in pairs}))
            text = f"{role}: quantized here to {labels}, relative error {100 * self.errors[role]:#.3g}%."
            self.remarks.append(Remark.detail(text))
        if ragged:
            text = f"{some(ragged, 2)}: FP8 per channel, since the shape is no multiple of 128."
            self.remarks.append(Remark.note(text))

    @property
    def parameters(self) -> dict[str, object]:
        return {"relative_error": self.errors} if self.errors else {}


def text_for(scheme: str, given: Texts | None) -> Texts | None:
    """The `calibration` that is given, or else the default for this scheme."""
    needs_data = scheme in ENCODINGS and ENCODINGS[scheme].bits < FEWEST_BITS_WITHOUT_DATA
    return OWN_TEXT if given is None and needs_data else given


def calibration_of(text: Texts | None, tokens: int | None, device: str) -> Calibration | None:
    """The request to calibrate that a pass's parameters make, or None if they give no text."""
    locations = (NO_TEXT,) if text is None else tuple(dict.fromkeys(locations_of(text)))
    if NO_TEXT in locations:
        if len(locations) > 1:
            raise SurgeonError(f"`calibration={NO_TEXT}` does not go with a text.")
        if tokens is not None or device != "auto":
            raise SurgeonError(f"`{'device' if tokens is None else 'calibration_tokens'}` goes with `calibration`.")
        return None
    if absent := [each for each in locations if isinstance(each, Path) and not each.exists()]:
        raise SurgeonError(
            f"{absent[0]}: no such file or folder. With `calibration={OWN_TEXT}`, the model writes a text."
        )
    if tokens is not None and (type(tokens) is not int or tokens < 2):
        raise SurgeonError(f"`calibration_tokens` must be a whole number of at least 2, not {tokens!r}.")
    return Calibration(locations, tokens, device)


def required_calibration(job: str, text: Texts | None, tokens: int | None, device: str) -> Calibration:
    """The request to calibrate for a job that needs a text, which by default is the model's own."""
    text = OWN_TEXT if text is None else text
    if NO_TEXT in locations_of(text) or not (data := calibration_of(text, tokens, device)):
        raise SurgeonError(f"{job} needs a text. Leave out `calibration`, and the model writes one.")
    return data


def per_channel(encoding: Encoding) -> Encoding:
    """The encoding with one scale for each row, if it has blocks of several rows. Any other stays as it is."""
    return encoding._replace(block=CHANNEL) if encoding.block[0] > 1 else encoding

"""What each unit of a checkpoint may become on its target, and the bytes and time that it takes, from headers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from ckpt_surgeon.analysis.speed import bytes_per_token, gpu_time, group_time, processor_time, reads_in_step
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import Block, has_whole_blocks
from ckpt_surgeon.dialects.layout import declare, to_compressed
from ckpt_surgeon.engines.advice import reason_to_avoid
from ckpt_surgeon.engines.rule import KERNEL_GROUP_SIZES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.passes.adapt import adapt
from ckpt_surgeon.passes.modules import selected_groups, take, with_tied_lm_head


class Usage(NamedTuple):
    """What budgets limit."""

    stored: int
    step: int  # the bytes read in one decoding step
    time: int  # the nanoseconds that the target's GPU spends on that step


def usage_of(checkpoint: Checkpoint, drafts: int) -> Usage:
    time = gpu_time(checkpoint, drafts, checkpoint.target.timed_device)
    return Usage(checkpoint.nbytes, bytes_per_token(checkpoint, drafts), time)


class Choice(NamedTuple):
    """One way to store a unit. With neither a `scheme` nor a `donor`, it stays as it is."""

    label: str
    usage: Usage
    scheme: str | None = None  # as `quantize` names it
    encoding: Encoding | None = None
    donor: int | None = None
    example: Module | None = None  # one of the unit's modules, as it is stored then
    cost: float = 0.0  # once it is measured: KL, or for a unit of the MTP head the acceptance that is lost

    @property
    def changes(self) -> bool:
        return self.scheme is not None or self.donor is not None

    @property
    def input_rounding(self) -> InputRounding | None:
        return self.example.scheme.codec.input_rounding(self.example) if self.example else None


@dataclass(frozen=True, eq=False)
class Unit:
    """Modules that an engine runs in one scheme: a fused group, a layer's experts, or the LM head."""

    name: str
    modules: list[Module]
    choices: list[Choice]  # first as it is, then rounded here, then from the donors

    @property
    def place(self) -> Place:
        return self.modules[0].place

    @property
    def has_alternatives(self) -> bool:
        return len(self.choices) > 1

    @property
    def smallest(self) -> Choice:
        return min(self.choices, key=lambda choice: choice.usage)

    @property
    def fastest(self) -> Choice:
        return min(self.choices, key=lambda choice: (choice.usage.time, choice.usage))

    @property
    def encodings(self) -> list[Encoding]:
        return [choice.encoding for choice in self.choices if choice.encoding]

    @property
    def donors(self) -> list[int]:
        return [choice.donor for choice in self.choices if choice.donor is not None]

    def with_choices(self, choices: list[Choice]) -> "Unit":
        return Unit(self.name, self.modules, choices)

    def with_costs(self, costs: Sequence[float]) -> "Unit":
        return self.with_choices([choice._replace(cost=cost) for choice, cost in zip(self.choices, costs, strict=True)])


class Menu(NamedTuple):
    """All that `fit` can choose from."""

    units: list[Unit]
    fixed: Usage  # of all other modules
    variants: list[Checkpoint]  # for each donor: the source with the donor's modules, as a build would store them
    remarks: list[Remark]
    partial_donors: Collection[int] = ()  # those with modules that the target rules out
    why_not_smaller: str = ""  # says why much of the model has no smaller choice, if that is so
    least_time: int = 0  # of a step, however little its GPU has to do
    noise_curve: Sequence[tuple[float, float]] = ()  # of `Noise`: second-order estimates of KL, each with the true KL

    def pinning(self, names: Collection[str]) -> "Menu":
        """The menu in which the units of these names can only stay as they are."""
        units = [unit.with_choices(unit.choices[:1]) if unit.name in names else unit for unit in self.units]
        return self._replace(units=units)


Allocation = dict[Unit, Choice]


def total(menu: Menu, allocation: Allocation) -> Usage:
    return Usage(*map(sum, zip(menu.fixed, *(choice.usage for choice in allocation.values()), strict=True)))


def step_of(menu: Menu, allocation: Allocation) -> int:
    """The nanoseconds of a step."""
    return max(total(menu, allocation).time, menu.least_time)


def unit_key(module: Module) -> tuple[object, ...]:
    """A key that is equal for a unit's modules in all checkpoints of one model."""
    place = module.place
    return place.submodel, place.mtp, place.layer, place.fused or place.path


def groups_by_key(checkpoint: Checkpoint) -> dict[object, list[Module]]:
    """The fused groups that may be quantized."""
    modules = [m for m in with_tied_lm_head(checkpoint) if m.role in roles.PROJECTIONS or m.is_lm_head]
    return {unit_key(group[0]): group for group in fused_groups(modules)}


def list_units(
    source: Checkpoint,
    donors: Sequence[Checkpoint],
    drafts: int,
    allow_different_model: bool,
    without_dropped: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
) -> Menu:
    built = _as_built(source)
    remaining = without_dropped(built)
    variants = [_as_built(_with_modules_of(source, donor, allow_different_model)) for donor in donors]
    offers = [_offers(donor, variant) for donor, variant in zip(donors, variants, strict=True)]
    pricing = _Pricing(source, drafts)
    as_built, units = groups_by_key(built), []
    for key, group in groups_by_key(source).items():
        if group[0].place.mtp and not remaining.mtp_modules:
            continue
        taken = (pricing.taken(offer[key], number) for number, offer in enumerate(offers) if key in offer)
        choices = [pricing.as_it_is(as_built[key]), *pricing.rounded(group), *filter(None, taken)]
        # No choice is closer to the source than the source, so another must save bytes.
        present = choices[0].usage
        smaller = [c for c in choices if c.usage.stored < present.stored or c.usage.step < present.step]
        units.append(Unit(_unit_name(group[0]), group, [choices[0], *smaller]))
    if not units:
        text = f"{source.label} has no linear layers of a known role, so there is nothing to choose."
        raise SurgeonError(f"{text} {source.unplaced_cause()}".rstrip())

    remarks = list(pricing.remarks())
    for number, donor in enumerate(donors):
        if not any(choice.donor == number for unit in units for choice in unit.choices):
            remarks.append(Remark.warning(f"{donor.label} has no quantized module that could be taken."))
        elif number in pricing.partial_donors:
            remarks.append(
                Remark.note(f"Only part of {donor.label} can be taken. The rest is in schemes that are left out.")
            )
    in_units = map(sum, zip(*(unit.choices[0].usage for unit in units), strict=True))
    fixed = Usage(*(whole - part for whole, part in zip(usage_of(remaining, drafts), in_units, strict=True)))
    cause = source.unplaced_cause() or _unsplittable_cause(units)
    return Menu(units, fixed, variants, remarks, pricing.partial_donors, cause, processor_time(source, drafts))


def _unsplittable_cause(units: list[Unit]) -> str:
    try:
        stacks.split(
            next((unit.modules for unit in units if not unit.has_alternatives and unit.modules[0].is_stack), [])
        )
    except SurgeonError as error:
        return str(error)
    return ""


def _unit_name(module: Module) -> str:
    place = module.place
    return f"{place.layer_name}.{place.fused}" if place.fused else module.name


def _as_built(checkpoint: Checkpoint) -> Checkpoint:
    """A mixture is stored as compressed-tensors, and the target's remedies may change its sizes."""
    return adapt(declare(to_compressed(checkpoint))) if checkpoint.is_quantized else checkpoint


def _with_modules_of(source: Checkpoint, donor: Checkpoint, allow_different_model: bool) -> Checkpoint:
    ours = groups_by_key(source)
    quantized = [group[0] for key, group in groups_by_key(donor).items() if key in ours and group[0].scheme.quantized]
    selectors = {f"mtp:{module.role}" if module.place.mtp else module.role for module in quantized}
    if not selectors:
        return source
    return take(source, donor, sorted(selectors), allow_different_model=allow_different_model)


def _offers(donor: Checkpoint, variant: Checkpoint) -> dict[object, list[Module]]:
    """The donor's quantized groups that the target runs with their values unchanged."""
    own = groups_by_key(donor)
    return {
        key: group
        for key, group in groups_by_key(variant).items()
        if key in own
        and all(module.scheme.quantized and weights.decodable(module) for module in (*own[key], *group))
        and len({module.scheme for module in group}) == 1
        and not any(operation.rounds for operation in group[0].weight.operations())
    }


def selected_units(menu: Menu, source: Checkpoint, select: Sequence[str]) -> tuple[set[str], list[Remark]]:
    """The names of the units that these selectors touch."""
    if not select:
        return set(), []
    modules, remarks = selected_groups(source, select)
    keys = {unit_key(module) for module in modules}
    return {unit.name for unit in menu.units if unit_key(unit.modules[0]) in keys}, remarks


class _Pricing:
    """The bytes and times of choices. Groups that are alike, as most layers are, are worked out once."""

    def __init__(self, source: Checkpoint, drafts: int) -> None:
        self._source, self._drafts = source, drafts
        self._known: dict[object, list[Choice]] = {}
        self._avoided: dict[str, list[Module]] = {}  # by reason, what it rules out
        self.partial_donors: set[int] = set()

    def remarks(self) -> Iterator[Remark]:
        for why, modules in self._avoided.items():
            schemes = ", ".join(sorted({module.label for module in modules}))
            places = ", ".join(sorted({module.role for module in modules}))
            yield Remark.detail(f"Not offered for {places}, since {why}: {schemes}.")

    def as_it_is(self, group: list[Module]) -> Choice:
        usage = self._usage(group[0], sum(module.nbytes for module in group))
        if group[0].is_lm_head and self._source.lm_head is None:
            usage = usage._replace(stored=0)  # It is the embedding, which stays.
        return Choice(group[0].label, usage)

    def taken(self, group: list[Module], donor: int) -> Choice | None:
        if not self._is_allowed(group):
            self.partial_donors.add(donor)
            return None
        usage = self._usage(group[0], sum(module.nbytes for module in group))
        return Choice(group[0].label, usage, donor=donor, example=group[0])

    def rounded(self, group: list[Module]) -> list[Choice]:
        kind = tuple(module.kind for module in group)
        if kind not in self._known:
            self._known[kind] = list(self._rounded(group))
        return self._known[kind]

    def _rounded(self, group: list[Module]) -> Iterator[Choice]:
        if not all(weights.decodable(m) and (not m.is_stack or stacks.splittable(m)) for m in group):
            return
        modules = stacks.split(group)
        examples = [module for module in modules if not module.place.expert]
        for scheme, encodings in _encodings(examples):
            for encoding in encodings:
                try:
                    encoded = weights.encode(examples, encoding, self._source.dtype)
                except SurgeonError:
                    continue  # The format cannot hold these shapes.
                if encoding.label != group[0].scheme.label and self._is_allowed(encoded):
                    stored = sum(module.nbytes for module in encoded) * (len(modules) // len(examples))
                    yield Choice(encoding.label, self._usage(encoded[0], stored), scheme, encoding, example=encoded[0])
                    # Above 4 bits, smaller groups are not worth their scales.
                    if encoding.block[1] and (encoding.bits > 4 or group[0].place.mtp):
                        break

    def _is_allowed(self, group: list[Module]) -> bool:
        reason = reason_to_avoid(group, self._source)
        if reason:
            # Without the scheme's name, one line serves for all schemes.
            self._avoided.setdefault(reason.text.replace(group[0].label, "these"), []).append(group[0])
        return not reason

    def _usage(self, example: Module, stored: int) -> Usage:
        source, drafts = self._source, self._drafts
        time = group_time(example, stored, source, drafts, source.target.timed_device)
        return Usage(stored, ceil(stored * reads_in_step(example, source, drafts)), time)


def _encodings(modules: list[Module]) -> Iterator[tuple[str, list[Encoding]]]:
    """The encodings to offer by scheme, with the fewest scales first. Whole rows are too coarse below 8 bits."""
    for scheme, encoding in ENCODINGS.items():
        if modules[0].place.mtp and encoding.bits in (5, 6):
            continue  # An MTP head gets fewer choices, since all of it is rounded to try each.
        if encoding.codec.is_integer:
            sizes = (0, *KERNEL_GROUP_SIZES) if encoding.bits == 8 else KERNEL_GROUP_SIZES
            yield scheme, [encoding._replace(block=(1, size)) for size in sizes]
        elif encoding.block[0] == 1 or _can_have_blocks(modules, encoding.block):
            yield scheme, [encoding]


def _can_have_blocks(modules: list[Module], block: Block) -> bool:
    """Whether the modules can be stored in blocks.

    If not, `quantize` would give them one scale a row, which is a choice of its own.
    """
    return not modules[0].is_lm_head and all(has_whole_blocks(module.shape, block) for module in modules)

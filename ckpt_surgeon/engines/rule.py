"""What a rule about an engine consists of, and finding the rules that strike a checkpoint."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, kinds_of
from ckpt_surgeon.core.target import SGLANG, VLLM, Target, Version
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.table import FAMILIES

TRANSFORMERS = "transformers"
SERVING_ENGINES = (VLLM, SGLANG)
ENGINE_NAMES = {VLLM: "vLLM", SGLANG: "SGLang", TRANSFORMERS: "transformers"}
# The releases whose source the rules were read from.
OLDEST: dict[str, Version] = {VLLM: (0, 19), SGLANG: (1, 0, 1), TRANSFORMERS: (5, 27)}
NEWEST: dict[str, Version] = {VLLM: (0, 35), SGLANG: (1, 0, 1), TRANSFORMERS: (5, 27)}


# A build asks about its result many times, and it may have 30,000 modules.
_known: WeakKeyDictionary[Checkpoint, tuple[Dialect, list[list[Module]]]] = WeakKeyDictionary()
KERNEL_GROUP_SIZES = (128, 64, 32)
_REPLICATED = {leaf for family in FAMILIES for leaf in family.replicated_leaves}


class Situation(NamedTuple):
    """A checkpoint on a target: all that a rule may ask about."""

    checkpoint: Checkpoint
    target: Target
    dialect: Dialect
    kinds: list[list[Module]]  # Modules that differ only in their layer and expert, so that one stands for all.
    drafts: bool  # whether the MTP head runs

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Situation":
        if checkpoint not in _known:
            _known[checkpoint] = dialect_of(checkpoint), kinds_of(m for m in checkpoint.modules.values() if not m.flaw)
        return cls(checkpoint, checkpoint.target, *_known[checkpoint], drafts=bool(checkpoint.mtp_modules))

    def on(self, target: Target) -> "Situation":
        return self._replace(target=target)

    @property
    def version(self) -> Version:
        return self.target.version or NEWEST[self.target.engine]

    @property
    def engine_name(self) -> str:
        return ENGINE_NAMES[self.target.engine]

    def examples(self, role: str) -> list[Module]:
        return [kind[0] for kind in self.kinds if kind[0].role == role]


class WayRound(NamedTuple):
    """How to serve a checkpoint as it is, although a rule strikes it."""

    flags: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()  # settings of variables, which stand before the command
    without_drafts: bool = False
    since: Version = ()  # the first vLLM that has the flags


def no_drafts(module: Module, situation: Situation) -> WayRound:
    return WayRound(without_drafts=True)


class Mended(NamedTuple):
    checkpoint: Checkpoint
    remarks: list[Remark]


ModuleTest = Callable[[Module, Situation], str]
# Gets the struck modules and the reason in words. Returns None if it cannot help.
Remedy = Callable[[list[Module], str, Situation], Mended | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """Its test returns what is wrong, in words, or an empty string."""

    code: str  # of the finding, or "" for a caution under the serve command
    evidence: str
    module_test: ModuleTest | None = None
    model_test: Callable[[Situation], str] | None = None

    # What it covers. An empty tuple stands for all.
    engines: tuple[str, ...] = (VLLM,)
    since: Version = ()
    fixed_in: Version | None = None
    gpus: tuple[str, ...] = ()
    families: tuple[type[Family], ...] = ()
    except_families: tuple[type[Family], ...] = ()
    dialects: tuple[str, ...] = ()
    only_with_drafts: bool = False

    needs: str = ""  # why `fixed_in` is the minimum version, as in "for the quantized LM head"
    is_fatal: bool = True  # if not, it is a warning, and builds leave it alone
    depends_on_tp: bool = False  # it is an error only where the user has named a size
    stops_every_build: bool = False  # No engine loads the result, so it is refused although no target is named.
    remedy: Remedy | None = None
    remedy_for_all: bool = False  # The fault is silent and the remedy changes no value, so builds always apply it.
    way_round: Callable[[Module, Situation], WayRound | None] | None = None
    environment: tuple[str, ...] = ()  # the way round its `model_test`

    def covers(self, situation: Situation) -> bool:
        """Whatever the GPU is."""
        family, version = type(situation.checkpoint.family), situation.version
        return (
            situation.target.engine in self.engines
            and self.since <= version
            and (self.fixed_in is None or version < self.fixed_in)
            and (not self.families or family in self.families)
            and family not in self.except_families
            and (not self.dialects or situation.dialect.name in self.dialects)
            and (situation.drafts or not self.only_with_drafts)
        )

    def hits(self, situation: Situation) -> Iterator["Hit"]:
        """Whether or not it covers the situation."""
        if self.model_test and (text := self.model_test(situation)):
            yield Hit(self, text, [], WayRound(environment=self.environment) if self.environment else None)
        if self.module_test:
            struck: dict[str, list[Module]] = {}
            for kind in situation.kinds:
                if text := self.module_test(kind[0], situation):
                    struck.setdefault(text, []).extend(kind)
            for text, modules in struck.items():
                yield Hit(self, text, modules, self.way_round(modules[0], situation) if self.way_round else None)


class Hit(NamedTuple):
    rule: Rule
    text: str
    modules: list[Module]  # none if it is about the whole model
    way_round: WayRound | None


def hits(rules: Sequence[Rule], situation: Situation) -> list[Hit]:
    """A rule for certain GPUs strikes only where the target names one of them."""
    gpu = situation.target.gpu
    covering = [rule for rule in rules if rule.covers(situation) and (not rule.gpus or gpu in rule.gpus)]
    return [hit for rule in covering for hit in rule.hits(situation)]


def saying(text: str, condition: Callable[[Module], bool]) -> ModuleTest:
    """A test with a fixed text, in which {label} and {engine} are filled in."""

    def test(module: Module, situation: Situation) -> str:
        return text.format(label=module.label, engine=situation.engine_name) if condition(module) else ""

    return test


class Cut(NamedTuple):
    length: int  # of the side that is cut
    ranks: int
    by_inputs: bool

    @property
    def width(self) -> int:
        """Of one rank's slice."""
        return self.length // self.ranks

    def problem(self, unit: int) -> str:
        """Empty if every slice is a whole number of units."""
        if self.length % (self.ranks * unit) == 0:
            return ""
        side = f"{self.length} {'inputs' if self.by_inputs else 'outputs'}"
        if self.ranks == 1:
            return f"{side} are no multiple of {unit}"
        multiples = f" that are multiples of {unit}" if unit > 1 else ""
        return f"{side} do not split into {self.ranks} parts{multiples}"


def largest_group_size(widths: Collection[int]) -> int:
    """The largest that has kernels and divides all these widths. 0 if there is none, which means whole rows."""
    return next((size for size in KERNEL_GROUP_SIZES if all(width % size == 0 for width in widths)), 0)


def cut_of(module: Module, situation: Situation) -> Cut | None:
    """None for a module that every rank holds whole, or whose shape is unknown."""
    leaf, settings = module.place.leaf, situation.checkpoint.settings
    is_known = module.role in roles.PROJECTIONS and len(module.shape) >= 2 and module.scheme.codec.understood
    # vLLM pads the slices of gpt-oss's experts.
    is_padded = module.is_stack and module.place.layout == roles.Layout.INTERLEAVED
    if not is_known or is_padded or leaf in _REPLICATED:
        return None
    by_inputs, ranks = module.place.is_output, situation.target.ranks
    length = module.shape[-1] if by_inputs else module.shape[-2]
    if leaf in ("k_proj", "v_proj"):
        # With fewer key and value heads than ranks, each is held by several.
        ranks = min(ranks, count(settings, "num_key_value_heads", "num_attention_heads") or ranks)
    elif leaf == "gate_up_proj":
        length //= 2
    elif leaf in ("in_proj_qkv", "in_proj_qkvz"):
        # Each of the joined parts is cut on its own, and the keys are the narrowest.
        length = count(settings, "linear_num_key_heads") * count(settings, "linear_key_head_dim") or length
    return Cut(length, ranks, by_inputs)


def cut_of_inputs(module: Module, situation: Situation) -> Cut | None:
    """Groups run along the inputs. A layer that is split by its outputs has all of them on every rank."""
    cut = cut_of(module, situation)
    return cut if cut is None or cut.by_inputs else Cut(module.shape[-1], 1, by_inputs=True)


def fitting_group_size(modules: Collection[Module], situation: Situation) -> int | None:
    """The largest that kernels take and that divides the present groups and each rank's inputs."""
    return next((size for size in KERNEL_GROUP_SIZES if all(_fits(m, size, situation) for m in modules)), None)


def _fits(module: Module, size: int, situation: Situation) -> bool:
    cut = cut_of_inputs(module, situation)
    if module.scheme.block[1] % size or not cut or cut.problem(size):
        return False
    # A slice of experts must hold more than one group, or Marlin misplaces their scales.
    return module.role != roles.EXPERTS or cut.width > size

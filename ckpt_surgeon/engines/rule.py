"""What a rule about an engine consists of, and finding the rules that strike a checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.target import SGLANG, VLLM, Target, Version
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.families.family import Family

TRANSFORMERS = "transformers"
SERVING_ENGINES = (VLLM, SGLANG)
ENGINE_NAMES = {VLLM: "vLLM", SGLANG: "SGLang", TRANSFORMERS: "transformers"}
# The releases whose source the rules were read from.
OLDEST: dict[str, Version] = {VLLM: (0, 19), SGLANG: (1, 0, 1), TRANSFORMERS: (5, 27)}
NEWEST: dict[str, Version] = {VLLM: (0, 35), SGLANG: (1, 0, 1), TRANSFORMERS: (5, 27)}


# A build asks about its result many times, and it may have 30,000 modules.
_known: WeakKeyDictionary[Checkpoint, tuple[Dialect, list[list[Module]]]] = WeakKeyDictionary()


def kinds_of(modules: Iterable[Module]) -> list[list[Module]]:
    kinds: dict[object, list[Module]] = {}
    for module in modules:
        if not module.flaw:
            kinds.setdefault((module.place.mtp, module.place.path, module.scheme, module.shape), []).append(module)
    return list(kinds.values())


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
            _known[checkpoint] = dialect_of(checkpoint), kinds_of(checkpoint.modules.values())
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

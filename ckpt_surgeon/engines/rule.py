"""Rules on what an engine refuses or gets wrong, their violations, and how tensor parallelism cuts a layer."""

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
NEWEST: dict[str, Version] = {VLLM: (0, 36), SGLANG: (1, 0, 1), TRANSFORMERS: (5, 27)}


# A build asks about its result many times, and it may have 30,000 modules.
_known: WeakKeyDictionary[Checkpoint, tuple[Dialect, list[list[Module]]]] = WeakKeyDictionary()
KERNEL_GROUP_SIZES = (128, 64, 32)
_REPLICATED = {leaf for family in FAMILIES for leaf in family.replicated_leaves}


class Deployment(NamedTuple):
    """A checkpoint on a target: all that a rule may ask about."""

    checkpoint: Checkpoint
    target: Target
    dialect: Dialect
    kinds: list[list[Module]]  # Modules that differ only in their layer and expert, so that one stands for all.
    drafts: bool  # whether the MTP head runs

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Deployment":
        if checkpoint not in _known:
            _known[checkpoint] = dialect_of(checkpoint), kinds_of(m for m in checkpoint.modules.values() if not m.flaw)
        return cls(checkpoint, checkpoint.target, *_known[checkpoint], drafts=bool(checkpoint.mtp_modules))

    def on(self, target: Target) -> "Deployment":
        return self._replace(target=target)

    @property
    def version(self) -> Version:
        return self.target.version or NEWEST[self.target.engine]

    @property
    def engine_name(self) -> str:
        return ENGINE_NAMES[self.target.engine]

    def examples(self, role: str) -> list[Module]:
        return [kind[0] for kind in self.kinds if kind[0].role == role]


class Workaround(NamedTuple):
    """How to serve a checkpoint as it is, although it violates a rule."""

    flags: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()  # settings of variables, which stand before the command
    without_drafts: bool = False
    since: Version = ()  # the first vLLM that has the flags

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.environment, *self.flags)


def no_drafts(module: Module, deployment: Deployment) -> Workaround:
    return Workaround(without_drafts=True)


class Mended(NamedTuple):
    checkpoint: Checkpoint
    remarks: list[Remark]


ModuleTest = Callable[[Module, Deployment], str]
# Gets the affected modules and the reason in words. Returns None if it cannot help.
Remedy = Callable[[list[Module], str, Deployment], Mended | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """Something that an engine refuses or gets wrong. Its test returns what is wrong, in words, or an empty string."""

    code: str  # of the finding, or "" for a caution under the serve command
    evidence: str
    module_test: ModuleTest | None = None
    model_test: Callable[[Deployment], str] | None = None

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
    workaround: Callable[[Module, Deployment], Workaround | None] | None = None
    environment: tuple[str, ...] = ()  # the workaround for its `model_test`

    def covers(self, deployment: Deployment) -> bool:
        """Whether the rule applies to this engine, version, family and dialect. The caller checks the GPU."""
        family, version = type(deployment.checkpoint.family), deployment.version
        return (
            deployment.target.engine in self.engines
            and self.since <= version
            and (self.fixed_in is None or version < self.fixed_in)
            and (not self.families or family in self.families)
            and family not in self.except_families
            and (not self.dialects or deployment.dialect.name in self.dialects)
            and (deployment.drafts or not self.only_with_drafts)
        )

    def violations(self, deployment: Deployment) -> Iterator["Violation"]:
        """Apply its tests, whether or not it covers the deployment."""
        if self.model_test and (text := self.model_test(deployment)):
            yield Violation(self, text, [], Workaround(environment=self.environment) if self.environment else None)
        if self.module_test:
            affected: dict[str, list[Module]] = {}
            for kind in deployment.kinds:
                if text := self.module_test(kind[0], deployment):
                    affected.setdefault(text, []).extend(kind)
            for text, modules in affected.items():
                yield Violation(
                    self, text, modules, self.workaround(modules[0], deployment) if self.workaround else None
                )


class Violation(NamedTuple):
    rule: Rule
    text: str
    modules: list[Module]  # none if it is about the whole model
    workaround: Workaround | None


def violations(rules: Sequence[Rule], deployment: Deployment) -> list[Violation]:
    """The violations of these rules. A rule for certain GPUs counts only where the target names one of them."""
    gpu = deployment.target.gpu
    covering = [rule for rule in rules if rule.covers(deployment) and (not rule.gpus or gpu in rule.gpus)]
    return [violation for rule in covering for violation in rule.violations(deployment)]


def saying(text: str, condition: Callable[[Module], bool]) -> ModuleTest:
    """A test with a fixed text, in which {label} and {engine} are filled in."""

    def test(module: Module, deployment: Deployment) -> str:
        return text.format(label=module.label, engine=deployment.engine_name) if condition(module) else ""

    return test


class Cut(NamedTuple):
    length: int  # of the side that is cut
    ranks: int
    by_inputs: bool

    @property
    def width(self) -> int:
        """The length of one rank's slice."""
        return self.length // self.ranks

    def problem(self, unit: int) -> str:
        """Why the slices are not whole numbers of units, or an empty string if they are."""
        if self.length % (self.ranks * unit) == 0:
            return ""
        side = f"{self.length} {'inputs' if self.by_inputs else 'outputs'}"
        if self.ranks == 1:
            return f"{side} are no multiple of {unit}"
        multiples = f" that are multiples of {unit}" if unit > 1 else ""
        return f"{side} do not split into {self.ranks} parts{multiples}"


def needs_humming(module: Module) -> bool:
    """Whether it has integers of a width that no other kernel computes."""
    return module.scheme.codec.is_integer and module.scheme.bits not in (4, 8)


def largest_group_size(widths: Collection[int]) -> int:
    """The largest that has kernels and divides all these widths. 0 if there is none, which means whole rows."""
    return next((size for size in KERNEL_GROUP_SIZES if all(width % size == 0 for width in widths)), 0)


def cut_of(module: Module, deployment: Deployment) -> Cut | None:
    """How tensor parallelism cuts a module. None for one that every rank holds whole, or whose shape is unknown."""
    leaf, settings = module.place.leaf, deployment.checkpoint.settings
    is_known = module.role in roles.PROJECTIONS and len(module.shape) >= 2 and module.scheme.codec.understood
    # vLLM pads the slices of gpt-oss's experts.
    is_padded = module.is_stack and module.place.layout == roles.Layout.INTERLEAVED
    if not is_known or is_padded or leaf in _REPLICATED:
        return None
    by_inputs, ranks = module.place.is_output, deployment.target.ranks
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


def cut_of_inputs(module: Module, deployment: Deployment) -> Cut | None:
    """Groups run along the inputs. A layer that is split by its outputs has all of them on every rank."""
    cut = cut_of(module, deployment)
    return cut if cut is None or cut.by_inputs else Cut(module.shape[-1], 1, by_inputs=True)


def fitting_group_size(modules: Collection[Module], deployment: Deployment) -> int | None:
    """The largest that kernels take and that divides the present groups and each rank's inputs."""
    return next((size for size in KERNEL_GROUP_SIZES if all(_fits(m, size, deployment) for m in modules)), None)


def _fits(module: Module, size: int, deployment: Deployment) -> bool:
    cut = cut_of_inputs(module, deployment)
    if module.scheme.block[1] % size or not cut or cut.problem(size):
        return False
    # A slice of experts must hold more than one group, or Marlin misplaces their scales.
    return module.role != roles.EXPERTS or cut.width > size or needs_humming(module)

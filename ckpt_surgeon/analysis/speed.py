"""The bytes that one decoding step of one stream reads, and the time that it takes, from the headers.

The GPU's time is the sum of its kernels' times and of fixed costs. The processor prepares the next step meanwhile, so
the slower of the two decides. docs/methods.md has the method and the errors.
"""

from statistics import median
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.codecs.ngram_table import table_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, count, expert_count
from ckpt_surgeon.core.devices import DEVICES, Device
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.units import counted

ACCEPTANCE = 0.7  # assumed of each draft, if those before it were accepted
MEASURED_ON = DEVICES["h100"]


class Kernel(NamedTuple):
    microseconds: float  # for a call, whatever it reads
    efficiency: float  # the share of the bandwidth at which it reads


class Kernels(NamedTuple):
    dense: Kernel  # one fused matrix, or the LM head
    experts: Kernel  # all routed experts of a layer, with their routing
    shared: Kernel  # what one matrix of the shared experts adds, which run beside the routed ones


# vLLM 0.35 on an H100, as scripts/step_constants.py prints them.
KERNELS = {
    "bf16": Kernels(Kernel(4.0, 0.89), Kernel(17.5, 0.82), Kernel(2.5, 0.89)),
    "fp8-block": Kernels(Kernel(7.8, 0.92), Kernel(21.1, 0.91), Kernel(2.8, 0.92)),
    "fp8-channel": Kernels(Kernel(5.8, 0.87), Kernel(50.6, 0.82), Kernel(2.1, 0.87)),
    "int2": Kernels(Kernel(6.1, 0.55), Kernel(32.7, 0.66), Kernel(4.0, 0.55)),
    "int3": Kernels(Kernel(6.5, 0.69), Kernel(33.5, 0.83), Kernel(2.7, 0.69)),
    "int4": Kernels(Kernel(9.8, 0.8), Kernel(29.9, 0.92), Kernel(4.7, 0.8)),
    "int5": Kernels(Kernel(6.7, 0.85), Kernel(33.8, 0.89), Kernel(2.6, 0.85)),
    "int6": Kernels(Kernel(6.2, 0.88), Kernel(32.4, 0.92), Kernel(4.3, 0.88)),
    "int8": Kernels(Kernel(10.6, 0.9), Kernel(35.1, 0.92), Kernel(4.1, 0.9)),
    "nvfp4": Kernels(Kernel(6.4, 0.73), Kernel(34.8, 0.92), Kernel(4.0, 0.73)),
}
# The GPU's microseconds in a block beside those kernels: norms, activations and attention itself.
BLOCKS = {"attention": 18.0, "mlp": 20.0}
# The processor's microseconds: for any step, more if the model has recurrent layers, and for each draft.
PROCESSOR = {"step": 2054.0, "recurrent": 1273.0, "draft": 1077.0}
_BEST_EFFICIENCY = max(kernel.efficiency for kernels in KERNELS.values() for kernel in kernels)
_USUAL_MICROSECONDS = {
    kind: median(getattr(each, kind).microseconds for each in KERNELS.values()) for kind in Kernels._fields
}
_BLOCK_NAMES = {roles.ATTENTION: "attention", roles.LINEAR_ATTENTION: "attention", roles.MLP: "mlp"}


def step_time(checkpoint: Checkpoint, drafts: int, device: Device) -> int:
    """The nanoseconds of a step at a short context. With several GPUs it leaves out the traffic between them."""
    return max(gpu_time(checkpoint, drafts, device), processor_time(checkpoint, drafts))


def tokens_per_second(nanoseconds: float, drafts: int) -> float:
    return 1e9 * sum(ACCEPTANCE**accepted for accepted in range(drafts + 1)) / nanoseconds


def drafts_in_words(drafts: int) -> str:
    return f"with {counted(drafts, 'draft')} at {ACCEPTANCE:.0%} acceptance" if drafts else "without drafts"


def processor_time(checkpoint: Checkpoint, drafts: int) -> int:
    """The nanoseconds below which no choice of schemes brings a step."""
    is_recurrent = any(kind[0].role == roles.LINEAR_ATTENTION for kind in checkpoint.kinds_by_layer)
    return round(1000 * (PROCESSOR["step"] + PROCESSOR["recurrent"] * is_recurrent + PROCESSOR["draft"] * drafts))


def gpu_time(checkpoint: Checkpoint, drafts: int, device: Device) -> int:
    groups: dict[object, tuple[Module, int]] = {}
    for kind in checkpoint.kinds_by_layer:
        example, stored = groups.get(kind[0].group, (kind[0], 0))
        groups[example.group] = example, stored + len(kind) * kind[0].nbytes
    places = [example.place for example, _ in groups.values() if example.role in _BLOCK_NAMES]
    blocks = {(place.mtp, place.layer_name, _BLOCK_NAMES[place.role]) for place in places}
    fixed = sum(round(1000 * BLOCKS[name]) * (drafts if is_mtp else 1) for is_mtp, _, name in blocks)
    return fixed + sum(group_time(example, stored, checkpoint, drafts, device) for example, stored in groups.values())


def group_time(example: Module, stored: int, checkpoint: Checkpoint, drafts: int, device: Device) -> int:
    """The nanoseconds that a step spends on a fused group of `stored` bytes, whose modules are like the example."""
    read = stored * reads_in_step(example, checkpoint, drafts) / checkpoint.target.ranks
    kind = {roles.EXPERTS: "experts", roles.SHARED: "shared"}.get(example.role, "dense")
    kernel: Kernel = getattr(KERNELS[_kernel_name(example.scheme)], kind)
    microseconds, efficiency = kernel
    if device.generation != MEASURED_ON.generation:
        microseconds = _USUAL_MICROSECONDS[kind]  # Other generations have other kernels, which were not timed.
    calls = 0  # The fixed costs include norms, routers and gates.
    if read and example.role in (roles.LM_HEAD, roles.EMBEDDING):
        calls = 1 + drafts
    elif read and len(example.shape) > 1 and example.role in (*roles.PROJECTIONS, roles.UNKNOWN):
        calls = drafts if example.place.mtp else 1
    # What a kernel takes beyond the best one is arithmetic, which does not slow down with the memory.
    reading = read / (_BEST_EFFICIENCY * device.bandwidth_gb)
    arithmetic = read * (1 / efficiency - 1 / _BEST_EFFICIENCY) / MEASURED_ON.bandwidth_gb
    return round(1000 * microseconds * calls + reading + arithmetic)


def _kernel_name(scheme: Scheme) -> str:
    """A format that was not timed counts as the nearest that was."""
    if not scheme.quantized:
        return "bf16"
    if scheme.codec.is_integer:
        return f"int{scheme.bits}" if f"int{scheme.bits}" in KERNELS else "int8"
    if scheme.bits <= 4:
        return "nvfp4"
    return "fp8-block" if scheme.in_blocks else "fp8-channel"


def bytes_per_token(checkpoint: Checkpoint, drafts: int = 0) -> int:
    """The weight bytes that one decoding step of one stream reads."""
    kinds = checkpoint.kinds_by_layer
    return round(sum(len(kind) * kind[0].nbytes * reads_in_step(kind[0], checkpoint, drafts) for kind in kinds))


def reads_in_step(module: Module, checkpoint: Checkpoint, drafts: int) -> float:
    """How often a step reads this module, on average. Each draft runs the MTP head and the LM head once more."""
    if module.holds_ngram_rows:
        return (1 + drafts) * _share_of_ngram_rows(module, checkpoint)
    is_table = module.role in (roles.EMBEDDING, roles.LM_HEAD)
    if module.role == roles.VISION or _is_looked_up(module, checkpoint) or (is_table and module.place.mtp):
        return 0
    if is_table:
        return 1 + drafts
    settings = checkpoint.settings
    experts, active = expert_count(settings), count(settings, *ACTIVE_EXPERT_KEYS)
    share = active / experts if experts and active and module.role == roles.EXPERTS else 1
    if module.place.mtp:
        return share * drafts
    # The trunk checks all drafts at once, and reads an expert once even if several of them are routed to it.
    return 1 - (1 - share) ** (1 + drafts) if drafts else share


def _share_of_ngram_rows(shard: Module, checkpoint: Checkpoint) -> float:
    """The rows that a token reads, over all rows of the table."""
    table, rows, number = table_name(shard), 0, 0
    while sibling := checkpoint.modules.get(f"{table}.shard_{number}"):
        rows, number = rows + sibling.weight.height, number + 1
    read = checkpoint.family.ngram_rows_per_token(checkpoint.settings) if checkpoint.family else 0
    return read / (rows or shard.shape[0])


def _is_looked_up(module: Module, checkpoint: Checkpoint) -> bool:
    """Whether a token reads only one row. An embedding that also serves as the LM head is read whole."""
    if module.role == roles.EMBEDDING:
        return checkpoint.lm_head is not None or is_known_drafter(checkpoint)
    place, family = module.place, checkpoint.family
    is_table = place.is_ple_table or place.role == roles.POSITIONS or place.path == "embed_tokens_per_layer"
    return is_table or (family is not None and place.path in family.looked_up)

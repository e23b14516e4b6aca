"""Quantizing or decoding Flash-Next's n-gram table, which is too large to be read twice."""

from math import isfinite
from typing import Literal, get_args

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.ngram_table import FP8_TABLE, NVFP4_TABLE, encode_table, largest_possible, table_name
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.rounding import require_finite
from ckpt_surgeon.codecs.weights import sampled_error
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import natural
from ckpt_surgeon.core.roles import NGRAM_TABLE
from ckpt_surgeon.core.tensor import band_rows, spans
from ckpt_surgeon.errors import SurgeonError, require_choice
from ckpt_surgeon.families.flash_next import shard_number, table_shards
from ckpt_surgeon.units import ceil_div

TableScheme = Literal["fp8", "nvfp4", "bf16"]
_SCHEMES = {"fp8": FP8_TABLE, "nvfp4": NVFP4_TABLE, "bf16": FLOAT}
# By the schemes of `quantize`.
_FORMS: dict[str, TableScheme] = {"fp8-block": "fp8", "fp8-channel": "fp8", "nvfp4": "nvfp4", "bf16": "bf16"}
_SAMPLED_BANDS, _SAMPLED_SHARDS = 128, 8
# Room for values that the sample misses. Both formats are floats under their scale, so only the smallest rows pay.
_HEADROOM = 16


def quantize_ngram_table(checkpoint: Checkpoint, scheme: TableScheme, *, largest: float | None = None) -> Checkpoint:
    """Round Flash-Next's n-gram table to FP8 or NVFP4, the two forms that vLLM loads, or decode it with `bf16`.

    The table has one scale, which provides for values up to `largest`. By default that is 16 times the largest value
    of a sample. A value beyond the range stops the build, and is never clipped.
    """
    require_choice(scheme, get_args(TableScheme))
    is_number = isinstance(largest, int | float) and not isinstance(largest, bool)
    if largest is not None and not (is_number and 1e-20 < largest < 1e20):
        raise SurgeonError(f"`largest` must be a number from 1e-20 to 1e20, not {largest!r:.40}.")
    # The shards and scales of all layers change together, since the config has one format for them all.
    in_tables = (module for module in checkpoint.modules.values() if module.place.path.startswith(NGRAM_TABLE))
    old, wanted = sorted(in_tables, key=lambda module: natural(module.name)), _SCHEMES[scheme]
    shards = [module for module in old if module.holds_ngram_rows]
    if not shards:
        raise SurgeonError(f"{checkpoint.label} has no n-gram table. Only Qwen3.8 Flash-Next has one.")
    if all(shard.scheme == wanted for shard in shards):
        return checkpoint.with_note(f"The n-gram table is {shards[0].label} already.")
    _require_readable(old)
    if wanted == FLOAT:
        decoded = [weights.as_floats(shard, "BF16") for shard in shards]
        return checkpoint.edit("quantize_ngram_table", put=decoded, drop=old, parameters={"scheme": scheme})
    return _quantized(checkpoint, old, scheme, largest)


def with_selected_table(checkpoint: Checkpoint, chosen: list[Module], scheme: str) -> Checkpoint:
    """The table's part in `quantize`. The checkpoint stays as it is if that scheme means no change for the table."""
    form = _FORMS.get(scheme)
    if form and any(module.holds_ngram_rows and module.scheme != _SCHEMES[form] for module in chosen):
        return quantize_ngram_table(checkpoint, form)
    return checkpoint


def _require_readable(modules: list[Module]) -> None:
    for module in modules:
        module.require_whole()
        if module.holds_ngram_rows and not module.scheme.codec.understood:
            raise SurgeonError(f"{module.name} is stored as {module.label} in a format that cannot be decoded.")
        if shard_number(module) is not None and module.weight.size and not module.holds_ngram_rows:
            raise SurgeonError(f"{module.name} has the shape {list(module.weight.shape)}, and a shard is a matrix.")
    for table in fused_groups(modules):
        shards = [module for module in table if module.holds_ngram_rows]
        if len(shards) > 1 and any(shard.place.path == NGRAM_TABLE for shard in shards):
            raise SurgeonError(f"{table_name(shards[0])} is stored both whole and in shards. Remove one of the two.")
        if shards and shards[0].table_scale and not isfinite(largest_possible(shards[0])):
            raise SurgeonError(f"The scale of {table_name(shards[0])} is NaN or infinity. See 'check --values'.")
        has_scale = any("weight_scale" in module.parts or "weight_scale_2" in module.parts for module in table)
        if has_scale and (plain := [shard for shard in shards if shard.scheme == FLOAT]):
            raise SurgeonError(f"{plain[0].name} is {plain[0].label} beside a scale, so its meaning is unclear.")


def _quantized(checkpoint: Checkpoint, old: list[Module], scheme: str, largest: float | None) -> Checkpoint:
    pairs: list[tuple[Module, Module]] = []
    wanted, put, ranges = _SCHEMES[scheme], [], []
    for table in fused_groups(module for module in old if module.holds_ngram_rows):
        shards = [shard for module in table for shard in _in_shards(module, checkpoint)]
        ranges.append(largest or _range_of(table))
        encoded, scale = encode_table(shards, wanted, ranges[-1])
        put += [*encoded, scale]
        pairs += zip(shards, encoded, strict=True)
    error = sampled_error(pairs)
    remarks = [Remark.note(f"n-gram table: quantized here to {wanted.label}, relative error {100 * error:#.3g}%.")]
    if label := next((module.label for module in old if module.table_scale), None):
        remarks.append(Remark.note(f"The n-gram table was {label}, so that adds to its first error."))
    if (typical := _error_of_typical_row(pairs)) > wanted.codec.usual_error(wanted.bits):
        text = (
            f"The n-gram table's scale provides for values up to {max(ranges):g}, and under it half of the rows are "
            f"off by {typical:.0%} or more. A smaller `largest` avoids that, if no value is beyond it."
        )
        remarks.append(Remark.warning(f"{text} FP8 holds smaller rows." if wanted == NVFP4_TABLE else text))
    parameters = {"scheme": scheme, "largest": max(ranges), "relative_error": error}
    return checkpoint.edit("quantize_ngram_table", put=put, drop=old, parameters=parameters).with_remarks(*remarks)


def _error_of_typical_row(pairs: list[tuple[Module, Module]]) -> float:
    """The median error of sampled rows. A token reads single rows, while the largest dominate the whole error."""
    errors = []
    for pair in pairs[:: ceil_div(len(pairs), _SAMPLED_SHARDS)]:
        stop = min(pair[0].shape[0], band_rows(pair[0].shape[1]))
        before, after = (weights.decode(shard).floats(0, stop).astype(np.float64) for shard in pair)
        sizes = np.linalg.norm(before, axis=1)
        errors.append(np.linalg.norm(after - before, axis=1)[sizes > 0] / sizes[sizes > 0])
    joined = np.concatenate(errors)
    return float(np.median(joined)) if joined.size else 0.0


def _in_shards(module: Module, checkpoint: Checkpoint) -> list[Module]:
    """The table in shards of the size that the config implies, as vLLM needs for NVFP4."""
    if module.name != table_name(module):
        return [module]
    values, shards, row = weights.decode(module), [], 0
    for path, shape in table_shards(checkpoint.settings, *module.shape).items():
        name, parts = module.name + path.removeprefix(NGRAM_TABLE), {"weight": values.sliced(row, row + shape[0])}
        shards.append(Module(name, parts, FLOAT, shape, module.place._replace(path=path)))
        row += shape[0]
    return shards


def _range_of(shards: list[Module]) -> float:
    """The largest value to provide for. A quantized table's scale gives it; any other table is sampled."""
    if all(shard.table_scale for shard in shards):
        largest = largest_possible(shards[0])
    else:
        bands = [(shard, rows) for shard in shards for rows in spans(shard.shape[0], band_rows(shard.shape[1]))]
        sample = bands[:: ceil_div(len(bands), _SAMPLED_BANDS)]
        maxima = np.array([np.abs(weights.decode(shard).floats(*rows)).max() for shard, rows in sample])
        require_finite(maxima, table_name(shards[0]))
        largest = _HEADROOM * float(maxima.max())
    return largest if largest > 1e-20 else 1.0

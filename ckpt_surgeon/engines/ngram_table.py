"""How vLLM learns the format of Flash-Next's n-gram table: from one key of the config, or else from the dialect."""

from ckpt_surgeon.codecs.ngram_table import FP8_TABLE, NVFP4_TABLE, table_holder, table_name
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import with_quantization, with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import NGRAM_TABLE
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.floats import Fp8Dialect
from ckpt_surgeon.engines.rule import Deployment, Mended
from ckpt_surgeon.families.flash_next import shard_count, shard_number
from ckpt_surgeon.units import size

KEY = "ple_embedding_dtype"
_KEY_VALUES = {FP8_TABLE: "float8_e4m3fn", NVFP4_TABLE: "nvfp4"}
_LARGE_BYTES = 40_000_000_000  # a third of a Spark's memory


def _shards(deployment: Deployment) -> list[Module]:
    return [module for kind in deployment.kinds if kind[0].holds_ngram_rows for module in kind]


def _by_dialect(shard: Module, deployment: Deployment) -> Scheme:
    if not deployment.dialect.covers_ngram_table:
        return FLOAT
    table = table_holder(shard, {})
    # Qwen's config leaves the table out if it names the table or a shard of it.
    declared = [deployment.dialect.lookup(module.name, module.place) for module in (table, shard)]
    if not declared[0].quantized or (deployment.dialect.default.quantized and not declared[1].quantized):
        return FLOAT
    return NVFP4_TABLE if declared[0].bits == 4 else FP8_TABLE


def is_misdeclared(module: Module, deployment: Deployment) -> str:
    if not module.holds_ngram_rows or not module.scheme.codec.understood:
        return ""
    stated = deployment.checkpoint.settings.get(KEY)
    if stated is not None:
        if stated == _KEY_VALUES.get(module.scheme):
            return ""
        return f"the n-gram table is stored as {module.label}, and the config's {KEY} is {stated!r:.30}"
    expected = _by_dialect(module, deployment)
    if expected == module.scheme:
        return ""
    label = expected.label if expected.quantized else "16 bits"
    return f"the n-gram table is stored as {module.label}, and by this config vLLM expects it in {label}"


def declared(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    """The key can name only a quantized format. A 16-bit table has to be left out by the quantization config."""
    checkpoint, scheme = deployment.checkpoint, affected[0].scheme
    if any(shard.scheme != scheme for shard in _shards(deployment)):
        return None
    config = with_setting(checkpoint.config, KEY, _KEY_VALUES.get(scheme))
    if scheme == FLOAT and (listed := [shard for shard in affected if _by_dialect(shard, deployment) != FLOAT]):
        tables = {table.name: table for table in (table_holder(shard, {}) for shard in listed)}
        modules = list(checkpoint.modules.values())
        config = with_quantization(config, deployment.dialect.declaring(list(tables.values()), modules))
    edited = checkpoint.edit("declare_ngram_table", config=config)
    return Mended(edited, [Remark.note(f"The config now tells vLLM that the n-gram table is {affected[0].label}.")])


def has_no_method(module: Module, deployment: Deployment) -> str:
    if (number := shard_number(module)) is not None and (problem := _shard_problem(module, number, deployment)):
        return problem
    if module.holds_ngram_rows and not module.scheme.codec.understood:
        return "vLLM loads the n-gram table only in 16 bits, or as FP8 or NVFP4 with one scale for the whole table"
    if module.holds_ngram_rows and module.scheme == NVFP4_TABLE and module.place.path == NGRAM_TABLE:
        return "vLLM loads an NVFP4 n-gram table only in shards"
    is_scale = module.place.path == NGRAM_TABLE and not module.parts.keys().isdisjoint(
        ("weight_scale", "weight_scale_2")
    )
    if is_scale and all(shard.scheme == FLOAT for shard in _shards(deployment)):
        return "vLLM has no place for the scale of an n-gram table that is stored in 16 bits"
    return ""


def _shard_problem(shard: Module, number: int, deployment: Deployment) -> str:
    checkpoint = deployment.checkpoint
    if number >= (parts := shard_count(checkpoint.settings)):
        return f"vLLM takes only {parts} shards of the n-gram table, by the config's split_ngram_parts"
    if (table := checkpoint.modules.get(table_name(shard))) and table.holds_ngram_rows:
        return "the n-gram table is stored both whole and in shards, and vLLM keeps whichever it reads last"
    if shard.scheme.quantized and len(shard.weight.shape) != 2:
        return "vLLM takes a shard of the n-gram table only as a matrix"
    return ""


def needs_the_key(module: Module, deployment: Deployment) -> str:
    is_needed = module.scheme == FP8_TABLE and not isinstance(deployment.dialect, Fp8Dialect)
    return "this release reads an FP8 n-gram table only under Qwen's FP8 config" if is_needed else ""


def is_large(deployment: Deployment) -> str:
    shards = [shard for shard in _shards(deployment) if shard.scheme != NVFP4_TABLE]
    if (total := sum(shard.nbytes for shard in shards)) < _LARGE_BYTES:
        return ""
    return (
        f"the n-gram table takes {size(total)} of the memory that the GPU shares; 'quantize --select ple --scheme "
        """nvfp4' shrinks it, and vLLM's --engram-config '{"disk_offload": true}' leaves it on disk"""
    )


def is_unknown_to_transformers(module: Module, deployment: Deployment) -> str:
    """Whether transformers would misread the table.

    It reads FP8 only where Qwen's config lists it, and takes any other table for 16 bits.
    """
    if not module.holds_ngram_rows:
        return ""
    is_listed = bool(deployment.dialect.config.get("modules_to_convert")) and _by_dialect(module, deployment) != FLOAT
    is_read = module.scheme == (FP8_TABLE if is_listed else FLOAT)
    return "" if is_read else f"a PLE table in {module.label} under this config"

"""The files beside the weights: which are carried over, and in what form."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Container
from contextlib import suppress
from io import BytesIO
from posixpath import dirname, join

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.tensor import File, MemoryFile
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.assembly import COPIES, effective_quantization, read_dialect
from ckpt_surgeon.storage import file_kinds, jsonfile, manifest, privacy
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.read.local import LocalFile, LocalSource
from ckpt_surgeon.storage.write import card
from ckpt_surgeon.storage.write.plan import PlannedShard

RECIPE = "fit-recipe.toml"
SECOND_CONFIG = "a second quantization config"
EMPTIED = "private; if a loader needs the value, give it to set_config"
_NO_PART = "no part of the model"
_SETTINGS = re.compile(r"(.*config.*|params|(.*_)?args)\.json")
# The settings that name code, each class as module.Class. The last two are of pipelines and sentence-transformers.
_CODE_SETTING = re.compile(r'"auto_map"\s*:\s*(?:\{[^{}]*|\[[^\]]*)|"(?:impl|type)"\s*:\s*"[^"]*"')
# The first reason that applies is the one reported.
_LEFT_BEHIND = [
    (re.compile(pattern, re.IGNORECASE | re.DOTALL), reason)
    for pattern, reason in [
        (r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|pkl|tflite)(\..*)?", "other weights"),
        (
            r".*\.(sig|asc|sigstore|sha256|sha1|md5)(\.json)?|.*(checksums?|sha\d*sums|md5sums?|crc32)(\.\w+)?",
            "a signature",
        ),
        (r"recipe\.yaml|quant_log\.csv|adapter_config\.json", "about the old weights"),
    ]
]


def config_bytes(checkpoint: Checkpoint) -> bytes:
    base = checkpoint.base
    # An unchanged config keeps its bytes. It is compared as text, since == would take 256.0 for 256.
    if repr(checkpoint.config) == repr(base.config) and (file := base.source.files.get(base.config_name)):
        data = jsonfile.content(file)
        if jsonfile.is_plain_utf8(data):
            return data
    return jsonfile.dump(checkpoint.config)


def index_bytes(weight_map: dict[str, str], total_size: int) -> bytes:
    """Formatted here, since json.dumps with an indent is ten times slower."""
    quote, index, separator = jsonfile.quote, BytesIO(), ""
    files = {file: quote(file) for file in set(weight_map.values())}
    index.write(f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{'.encode())
    for name in sorted(weight_map):
        index.write(f"{separator}\n    {quote(name)}: {files[weight_map[name]]}".encode())
        separator = ","
    index.write(b"\n  }\n}\n")
    return index.getvalue()


def quantization_copies(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Each separate file with a quantization config that the base has, updated to agree with the config."""
    names = checkpoint.quantization_copies.keys() - {modelopt.FILE}
    copies = {name: jsonfile.dump(quantization_of(checkpoint.config) or {}) for name in sorted(names)}
    return copies | _modelopt_copy(checkpoint)


def _modelopt_copy(checkpoint: Checkpoint) -> dict[str, bytes]:
    copies = checkpoint.quantization_copies
    if modelopt.FILE not in copies:
        return {}
    updated = read_dialect(effective_quantization(checkpoint.config, copies)).updated_file(copies[modelopt.FILE])
    return {modelopt.FILE: jsonfile.dump(updated)} if updated else {}


def other_files(checkpoint: Checkpoint, shards: list[PlannedShard]) -> tuple[dict[str, bytes | File], dict[str, str]]:
    """The files to write beside the shards, with the config last, and the reason for each that is left behind."""
    base = checkpoint.base
    files: dict[str, bytes | File] = {}
    left_behind = {}
    rewritten = {base.config_name, base.index_name, MANIFEST, card.NAME, *base.shards}
    new_card = card.updated(checkpoint)
    named = _remote_code(checkpoint) | _shown_in(new_card)
    for name, file in checkpoint.files.items():
        if name in rewritten:
            continue
        if _is_input(file, checkpoint):
            left_behind[name] = "an input of this build"
        elif reason := _reason_to_leave(name, file, name in named):
            left_behind[name] = reason
        else:
            files[name] = _as_carried(name, file)
    if isinstance(base.source, LocalSource):
        left_behind |= base.source.skipped
    # Older vLLM releases read ModelOpt's config only from this file, and not from config.json.
    files |= _modelopt_copy(checkpoint)
    files[card.NAME] = new_card
    weight_map = {name: shard.name for shard in shards for name, _ in shard.tensors}
    assert weight_map.keys() == checkpoint.tensors.keys(), "the shards must hold every tensor"
    files[base.index_name] = index_bytes(weight_map, sum(shard.data_bytes for shard in shards))
    if checkpoint.config:
        files[base.config_name] = config_bytes(checkpoint)
    wanted = manifest.keys_set_on_purpose(base.manifest, checkpoint.steps)
    for name, content in files.items():
        if isinstance(content, bytes) and name != base.index_name and not file_kinds.is_vocabulary(name):
            files[name], removed = public_form(name, content, wanted)
            left_behind |= {f"{what} in {name}": reason for what, reason in removed.items()}
    unasked = [name for name in left_behind if file_kinds.is_system_clutter(name) or file_kinds.is_tool_state(name)]
    return files, {name: reason for name, reason in left_behind.items() if name not in unasked and name not in files}


def public_form(name: str, content: bytes, wanted: Container[str]) -> tuple[bytes, dict[str, str]]:
    """A text file's content without private values, and each thing that was removed with its reason."""
    removed = {}
    if is_settings(name):
        with suppress(jsonfile.Unreadable):
            settings, keys = privacy.public_settings(jsonfile.parse_settings(content), wanted)
            content = jsonfile.dump(settings) if keys else content
            # Loaders overwrite these two.
            removed = {key: "private" if key in ("_name_or_path", "name_or_path") else EMPTIED for key in keys}
    text = jsonfile.as_plain_utf8(content)
    if name.endswith(".md") and (public := privacy.without_paths(text)) != text:
        content = text = public
        removed["a local path"] = "private"
    if privacy.holds_credential(text):
        content, removed["a credential"] = privacy.without_credentials(text), "private"
    return content, removed


def is_settings(name: str) -> bool:
    return bool(_SETTINGS.fullmatch(name))


def is_scanned(file: File) -> bool:
    """Whether this is a text file that may hold something private. A vocabulary's tokens can look like anything."""
    if file_kinds.is_vocabulary(file.name):
        return False
    start = jsonfile.start_of(file, 4096)
    return b"\0" not in start or start.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


def _as_carried(name: str, file: File) -> bytes | File:
    """What to write for a file. JSON becomes plain UTF-8, as transformers needs; any text is read for the scan."""
    if name.endswith(".json") and not jsonfile.is_plain_utf8(jsonfile.start_of(file)):
        return jsonfile.as_plain_utf8(jsonfile.content(file, limits.CARRIED_FILE_BYTES))
    is_read_now = isinstance(file, MemoryFile) or is_scanned(file)
    return jsonfile.content(file, limits.CARRIED_FILE_BYTES) if is_read_now else file


def _is_input(file: File, checkpoint: Checkpoint) -> bool:
    """Whether the build reads this file, or its subfolder, as a text or a recipe."""
    if not isinstance(file, LocalFile):
        return False
    inputs = (*checkpoint.input_files, *(checkpoint.calibration.paths if checkpoint.calibration else ()))
    places = (file.path, file.path.parent) if "/" in file.name else (file.path,)
    return not set(map(real_path, inputs)).isdisjoint(map(real_path, places))


def _remote_code(checkpoint: Checkpoint) -> set[str]:
    """The code that the settings name, whatever it is called, with the modules and the files that it names in turn."""

    def text_of(name: str) -> str:
        file = checkpoint.files[name]
        return "" if file.size > limits.JSON_BYTES else jsonfile.content(file).decode(errors="replace")

    own = filter(file_kinds.belongs_to_model, checkpoint.files)
    settings = [text_of(name) for name in own if is_settings(name) or name == "modules.json"]
    classes = " ".join(_CODE_SETTING.findall(" ".join([jsonfile.dump(checkpoint.config).decode(), *settings])))
    pending = [f"{module}.py" for module in re.findall(r'(?:"|--)(\w+(?:-\w+)*)\.\w+"', classes)]
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name in checkpoint.files and name not in found:
            found.add(name)
            if name.endswith(".py"):
                pending += [join(dirname(name), other) for other in _named_in_code(text_of(name))]
    return found


def _named_in_code(code: str) -> list[str]:
    """Relative imports, and quoted names such as that of a vocabulary. Not all of them are files."""
    code = re.sub(r"^if __name__ ?==.*\n(?:[ \t].*\n?|\r?\n)*", "", code, flags=re.MULTILINE)  # No loader runs that.
    names = re.findall(r"""["'](\w[\w./-]{0,200}\.(?!py\b)\w+)["']""", code)
    for module, imported in re.findall(r"^[ \t]*from \.([\w.]*) import (\([^()]*\)|.*)", code, re.MULTILINE):
        path = module.replace(".", "/")
        names += [f"{path}.py", join(path, "__init__.py")]
        names += [join(path, f"{word}.py") for word in re.findall(r"\w+", imported)]
    return names


def _shown_in(model_card: bytes) -> set[str]:
    """The pictures and pages that the card shows or links to."""
    targets = re.findall(r"""(?:\]\(|(?:src|href)=["'])(?:\./)?([^\s"'()]+)""", model_card.decode(errors="replace"))
    return set(filter(file_kinds.DOCUMENT.fullmatch, targets))


def _reason_to_leave(name: str, file: File, is_named: bool) -> str | None:
    """Why a file is not carried over. None if it is the model's by its name, or its code or card names it."""
    if name == RECIPE:
        return None if isinstance(file, MemoryFile) else "about the old weights"
    if name in COPIES:
        return SECOND_CONFIG
    if name in ("params.json", "config.json"):
        return "the config of another set of weights"
    if reason := next((reason for pattern, reason in _LEFT_BEHIND if pattern.fullmatch(name)), None):
        return reason
    if file_kinds.is_private(name) or not (file_kinds.belongs_to_model(name) or is_named):
        return _NO_PART
    return "too large" if file.size > limits.CARRIED_FILE_BYTES else None

"""Removing what trainers and quantizers note about their user: local paths, credentials and calibration text."""

import re
from collections.abc import Container
from typing import Any

_CREDENTIAL = re.compile(
    rb"\b(?:hf_|api_org_|gh[pousr]_)[A-Za-z0-9]{20,}|\b(?:github_pat_|glpat-|wandb_v1_|sk-|xox[abp]-)[\w-]{32,}"
    rb"|\bAKIA[A-Z0-9]{16}\b|(?<=://)[^\s/:@\"']{1,100}:[^\s/@\"']{1,200}(?=@)|(?<=-----BEGIN )[A-Z ]*PRIVATE KEY"
    rb"|(?P<key>(?i:token|api_?key|secret|password)[\"']? ?[:=] ?[\"']?)(?:ms-)?[0-9a-f][0-9a-f-]{31,}"
)
# A path into a home folder, or any absolute one but those of the system, of a web API, of a link and of an example.
_PRIVATE_PATH = re.compile(
    r"(?:(?<![\w-])/(?:home|Users)/|\b[A-Za-z]:[\\/]+Users[\\/]"
    r"""|(?<![^\s"'`=\[(,])(?<!\]\()(?<!href=")(?<!src=")"""
    r"/(?!(?:path|your)|(?:usr|s?bin|dev|etc|lib|opt|proc|sys|tmp|var|app|api|v[0-9]|models?)/)[A-Za-z][\w.-]*/(?=\w))"
    r"[^\s\"'`()\[\]<>]+"
)
_DATA_PATH = re.compile(
    r"(?:(?<![\w:/.-])(?:~|\$HOME|\.\.?)?|(?:(?<=[-:] )|(?<=\]\())[\w-]+)/[\w./-]{1,500}\.(?:jsonl|parquet|csv|arrow)\b"
    r"|(?<![\w/.])(?:(?:(?:s3|gs|hdfs)://|home/\w+/)[\w./-]{1,500}|\.\./[\w./-]{1,500}\.(?:json|txt)\b)"
)
# Two separators in an absolute path, since a token can look like /think.
_LOCAL_PATH = re.compile(
    r"(?:file:)?/+[^/]+/.*|(?:(?:~\w*|\.\.?)/\.?\w|\.\./|[A-Za-z]:[\\/]|\\\\\w|(?:s3|gs|hdfs)://).*"
)
_SECRET_KEY = re.compile(
    r"(?:.*_)?(?:(?:auth|hf|hub|access|api)_?token|(?:api|access|secret)_?key|password|secret)s?", re.IGNORECASE
)
# Special tokens go by any name. But all except the usual ones have brackets or the like, which no credential has.
_TOKEN_KEY = re.compile(
    r"(?!(?:.*_)?(?:[be]o[a-z]|unk|sep|pad|cls|mask|image|img|video|audio|patch|tile|start|end)_).*token", re.IGNORECASE
)
_BARE_WORD = re.compile(r"[A-Za-z0-9][\w.:/+=-]{3,}", re.ASCII)
_DATA_KEY = re.compile(r"(?:.*_)?(?:dataset|data|calib\w*)s?", re.IGNORECASE)
_PLACE_KEY = re.compile(r"(?:.*_)?(?:path|file|dir|folder)s?", re.IGNORECASE)
_TEXT_KEY = re.compile(r".*(?:token|tokens|tokens_decoder|template|prompts?)")
# A relative path with one separator differs from a Hub id only in that its folder has a usual name.
_USUAL_FOLDER = re.compile(
    r"(?:\w*[_-])?(?:out|output|checkpoint|ckpt|model|run|result|save|saved|export|experiment|exp|weight|merged|data"
    r"|dataset|client|customer|project|work|tmp|cache|log|finetune|lora|adapter)s?(?:_\w+|[0-9]*)/.*"
)
_PUBLIC_NAME = re.compile(r"(?:\w[\w.-]*/)?[\w.-]*|https://\S+")
DATA_FILE = re.compile(r".*\.(?:jsonl|ndjson|csv|tsv|parquet|arrow|gz|zst|zip|log)", re.IGNORECASE | re.DOTALL)
_USUAL_WORD = re.compile(
    r"[0-9]{0,6}|adapter|all|args|build|checkpoint|config|consolidated|data|eval|events|fit|hf|index|log|model|notes|of"
    r"|optimizer|original|params|pytorch|quant|quantization|quantize|recipe|results|rng|runs|safetensors|scheduler|state"
    r"|test|tokenizer|train|trainer|training|bin|csv|gguf|jpg|jsonl?|md|onnx|parquet|png|pth?|py|sig|toml|txt|yaml"
)
_REMOVED = "REMOVED"


def holds_credential(data: bytes) -> bool:
    return bool(_CREDENTIAL.search(data))


def without_credentials(data: bytes) -> bytes:
    return _CREDENTIAL.sub(rb"\g<key>" + _REMOVED.encode(), data)


def holds_private_path(data: bytes) -> bool:
    return bool(_PRIVATE_PATH.search(data.decode(errors="replace")))


def without_paths(card: bytes) -> bytes:
    """A model card without private paths, and without local ones to training data or to the model that it came from."""
    text = card.decode(errors="surrogateescape")
    # A trainer names its base in the metadata, and again in the text.
    for entry in re.finditer(r"^base_model:\s*(?:- )?[\"']?((?:~|\.\.?)?/[^\"'\r\n]+).*\n", text, re.MULTILINE):
        text = text.replace(entry[0], "").replace(entry[1], _REMOVED)
    return _DATA_PATH.sub(_REMOVED, _PRIVATE_PATH.sub(_REMOVED, text)).encode(errors="surrogateescape")


def public_name(file_name: str) -> str:
    """The name with a * for each word that could tell more than what kind of file it is."""
    return re.sub(r"[^-_./]+", lambda word: word[0] if _USUAL_WORD.fullmatch(word[0]) else "*", file_name)


def public_settings(settings: dict[str, Any], wanted: Container[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """A copy whose private values are empty, and the keys of those. The keys in `wanted` keep their values.

    The keys stay too, since some loaders require one whose value they do not use.
    """
    emptied: list[str] = []

    def public(dotted_key: str, value: Any, in_data: bool = False) -> Any:
        key = dotted_key.rpartition(".")[2]
        items = value if isinstance(value, list) else [value]
        texts = [item for item in items if isinstance(item, str) and item]
        is_data = bool(_DATA_KEY.fullmatch(key))
        is_secret = _SECRET_KEY.fullmatch(key) or (_TOKEN_KEY.fullmatch(key) and any(map(_BARE_WORD.fullmatch, texts)))
        in_data = in_data or is_data
        if _TEXT_KEY.fullmatch(key) and not (is_secret or in_data):
            return value
        if isinstance(value, dict):
            return public_items(value, in_data)
        holds_records = is_data and any(isinstance(item, dict) for item in items)
        if key not in wanted and (holds_records or any(is_secret or _is_private(key, text, in_data) for text in texts)):
            emptied.append(key)
            return "" if key.endswith("name_or_path") else None
        return [public(key, item, in_data) for item in value] if isinstance(value, list) else value

    def public_items(items: dict[str, Any], in_data: bool = False) -> dict[str, Any]:
        # A mixture of datasets has their paths as its keys.
        paths = [key for key in items if _is_data_file(key) or re.match("/home/|/Users/|~/", key)]
        emptied.extend("a path" for _ in paths)
        return {key: public(key, item, in_data) for key, item in items.items() if key not in paths}

    return public_items(settings), emptied


def _is_data_file(text: str) -> bool:
    return "/" in text and not text.startswith("https://") and bool(DATA_FILE.fullmatch(text))


def _is_private(key: str, text: str, in_data: bool) -> bool:
    if in_data or _PLACE_KEY.fullmatch(key):
        # Both look like a Hub id, and are none.
        names_data = in_data or re.search("data|calib", key)
        is_data = DATA_FILE.fullmatch(text) or (names_data and text.endswith((".txt", ".json")))
        is_folder = _USUAL_FOLDER.fullmatch(text) or ("/" in text and key.endswith(("dir", "folder")))
        if is_data or is_folder or not _PUBLIC_NAME.fullmatch(text):
            return True
    is_path = any(map(_LOCAL_PATH.fullmatch, (text, *re.split(r"[\s=,\"']", text)))) or _PRIVATE_PATH.search(text)
    return bool(is_path) or _is_data_file(text) or holds_credential(text.encode(errors="replace"))

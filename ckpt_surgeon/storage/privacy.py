"""Removing what trainers and quantizers note about their user: local paths, credentials and calibration text."""

import re
from collections.abc import Container
from typing import Any

_CREDENTIAL = re.compile(
    rb"\b(?:hf_|api_org_|gh[pousr]_)[A-Za-z0-9]{20,}|\b(?:github_pat_|glpat-|wandb_v1_|sk-|xox[abp]-)[\w-]{32,}"
    rb"|\bAKIA[A-Z0-9]{16}\b|(?<=://)[^\s/:@\"']{1,100}:[^\s/@\"']{1,200}(?=@)|(?<=-----BEGIN )[A-Z ]*PRIVATE KEY"
)
_HOME_PATH = re.compile(r"(?:(?<![\w.-])/(?:home|Users)/|\b[A-Za-z]:[\\/]+Users[\\/])[^\s\"'`()\[\]<>]+")
_DATA_PATH = re.compile(r"(?<![\w:/.-])(?:~|\.\.?)?/[\w./-]{1,500}\.(?:jsonl|parquet|csv|arrow)\b")
# Two separators, since a token can look like /think.
_LOCAL_PATH = re.compile(r"(?:file:/*|~\w*|\.\.?)?/[^/\n]+/[^\n]*|(?:[A-Za-z]:[\\/]|\\\\\w|(?:s3|gs|hdfs)://)[^\n]*")
_SECRET_KEY = re.compile(
    r"(?:.*_)?(?:(?:auth|hf|hub|access|api)_?token|(?:api|access|secret)_?key|password|secret)", re.IGNORECASE
)
_PLACE_KEY = re.compile(r"(?:.*_)?(?:path|file|dir|folder|dataset|data|calib\w*)s?", re.IGNORECASE)
_TEXT_KEY = re.compile(r".*(?:token|tokens|tokens_decoder|template|prompts?)")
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
    return _CREDENTIAL.sub(_REMOVED.encode(), data)


def without_paths(card: bytes) -> bytes:
    """A model card without local paths into a home folder, to training data, or to the model that it came from."""
    text = card.decode(errors="surrogateescape")
    # A trainer names its base in the metadata, and again in the text.
    for entry in re.finditer(r"^base_model:\s*(?:- )?[\"']?((?:~|\.\.?)?/[^\"'\r\n]+).*\n", text, re.MULTILINE):
        text = text.replace(entry[0], "").replace(entry[1], _REMOVED)
    return _DATA_PATH.sub(_REMOVED, _HOME_PATH.sub(_REMOVED, text)).encode(errors="surrogateescape")


def public_name(file_name: str) -> str:
    """The name with a * for each word that could tell more than what kind of file it is."""
    return re.sub(r"[^-_./]+", lambda word: word[0] if _USUAL_WORD.fullmatch(word[0]) else "*", file_name)


def public_settings(settings: dict[str, Any], wanted: Container[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """A copy whose private values are empty, and the keys of those. A value in `wanted` stays.

    The keys stay too, since some loaders require one whose value they do not use.
    """
    emptied: list[str] = []

    def public(key: str, value: Any, is_top: bool = False) -> Any:
        is_secret = bool(_SECRET_KEY.fullmatch(key)) or (is_top and key == "token")
        if _TEXT_KEY.fullmatch(key) and not is_secret:
            return value
        if isinstance(value, dict):
            return {inner: public(inner, item) for inner, item in value.items()}
        items = value if isinstance(value, list) else [value]
        texts = [item for item in items if isinstance(item, str) and item and item not in wanted]
        if any(is_secret or _is_private(key, text) for text in texts):
            emptied.append(key)
            return "" if key.endswith("name_or_path") else None
        return [public(key, item) for item in value] if isinstance(value, list) else value

    return {key: public(key, value, is_top=True) for key, value in settings.items()}, emptied


def _is_private(key: str, text: str) -> bool:
    if _PLACE_KEY.fullmatch(key):
        # Both look like a Hub id, and are none.
        is_data = DATA_FILE.fullmatch(text) or (re.search("data|calib", key) and text.endswith((".txt", ".json")))
        is_folder = "/" in text and key.endswith(("dir", "folder"))
        if is_data or is_folder or not _PUBLIC_NAME.fullmatch(text):
            return True
    is_path = _LOCAL_PATH.fullmatch(text) or _HOME_PATH.search(text)
    return bool(is_path) or holds_credential(text.encode(errors="replace"))

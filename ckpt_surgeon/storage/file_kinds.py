"""What a file in a checkpoint's folder is, going by its name relative to that folder."""

import re

_FLAGS = re.IGNORECASE | re.DOTALL
_CARRIED_FOLDER = re.compile(r"(additional_)?chat_templates|licenses|[0-9]+_Pooling", _FLAGS)
# The names are exact, since a trainer's folder also has the likes of training_config.json and hf_token.txt.
_MODEL_FILES = (
    # Weights and settings
    r".*\.safetensors(\.index\.json)?|(config|configuration|params|provenance|dtypes|modules)\.json",
    r"(generation|(\w+_)?(pre)?processor|(\w+_)?tokenizer|(hf_)?quant(ize|ization)?)_config\.json",
    r"(sentence_[\w-]+|adapter|decision|joint_head)_config\.json|config_sentence_transformers\.json",
    # Tokenizers and templates
    r"(tokenizer[\W_v0-9]*|tekken|special_tokens_map|added_tokens|chat_template|normalizer|emoji|byte_maps)\.json",
    r"(\w+_)?vocab(-\w+)?\.(json|txt|bpe)|(merges|dict|system_prompt)\.txt|bpe\.codes",
    r"word_(shape|pronunciation)\.json|.*\.(model(\.v[0-9]\w*)?|tiktoken|spm|tokenizer|jinja2?|j2)",
    # Remote code, and parsers for vLLM
    r"(modell?ing|modular|configuration|tokenization|((image|video|audio)_)?processing|feature_extraction)_\w+\.py",
    r"\w+_(tool|reasoning)_parser\.py|__init__\.py",
    # The card and the terms
    r"readme([_.-][a-z]{2}([_-][a-z]{2})?)?(\.md)?",
    r"([\w -]*[_ -])?(licen[cs]es?|notices?|copying|us(ag)?e_policy)([_ -][\w -]*|-[\w.-]*[0-9])?(\.(md|txt|rst|pdf))?",
)
_MODEL_FILE = re.compile("|".join(_MODEL_FILES), _FLAGS)
_LICENCE_TEXT = re.compile(r"[^.]+(\.[0-9][^.]*)*(\.(md|txt|rst|pdf))?", _FLAGS)
DOCUMENT = re.compile(r".*\.(md|pdf|png|jpe?g|gif|svg|webp)", _FLAGS)
_LOG = re.compile(r".*\.(log(\.[0-9]+)?|out|err)", _FLAGS)
_SYSTEM_CLUTTER = re.compile(
    r"\.DS_Store|\._.*|Icon\r|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier|\.directory|\.nfs[0-9a-f]+|.*\.pyc", _FLAGS
)
_TOOL_FOLDERS = (".git/", ".cache/huggingface/", ".ipynb_checkpoints/")


def is_carried_folder(name: str) -> bool:
    """Whether the files of this subfolder are copied to an output."""
    return bool(_CARRIED_FOLDER.fullmatch(name))


def belongs_to_model(name: str) -> bool:
    """Whether this is one of a checkpoint's own files: weights, settings, tokenizer, templates, code or licence."""
    folder, _, file_name = name.rpartition("/")
    if is_system_clutter(name) or file_name.startswith(".") or (folder and not is_carried_folder(folder)):
        return False
    return bool((_LICENCE_TEXT if folder.lower() == "licenses" else _MODEL_FILE).fullmatch(file_name))


def is_log(name: str) -> bool:
    return bool(_LOG.fullmatch(name))


def is_system_clutter(name: str) -> bool:
    """Whether a file manager, a file system or Python made this file unasked, so that nobody would miss it."""
    return bool(_SYSTEM_CLUTTER.fullmatch(name.rpartition("/")[2]))


def is_tool_state(name: str) -> bool:
    """Whether Git, the Hub's client or Jupyter keeps this file for itself."""
    return name in (".git", ".gitattributes", ".gitignore") or name.startswith(_TOOL_FOLDERS)

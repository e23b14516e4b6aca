"""What a file in a checkpoint's folder is, going by its name relative to that folder."""

import re

from ckpt_surgeon.storage.privacy import DATA_FILE

_FLAGS = re.IGNORECASE | re.DOTALL
_CARRIED_FOLDER = re.compile(r"(additional_)?chat_templates|licenses|[0-9]+_Pooling", _FLAGS)
_VOCABULARY = re.compile(
    r"(tokenizer[\W_v0-9]*|tekken|added_tokens|normalizer|emoji|byte_maps|word_(shape|pronunciation))\.json"
    r"|((source|target|src|tgt|entity)_)?vocab(-(src|tgt))?\.(json|txt|bpe)|(merges|dict)\.txt|bpe\.codes"
    r"|.*\.(model(\.v[0-9]\w*)?|tiktoken|spm|tokenizer)",
    _FLAGS,
)
_TERMS = r"(licen[cs]es?|notices?|copying|us(ag)?e_policy)"
_ABOUT_TERMS = r"(model|code|weights|data|third|party|open|source|acceptable|agreement|apache|bsd|mit|llama|gemma|qwen)"
# The names are exact, since a trainer's folder also has the likes of training_config.json and hf_token.txt.
_MODEL_FILES = (
    # Weights and settings
    r".*\.safetensors(\.index\.json)?|(config|configuration|params|provenance|dtypes|modules)\.json",
    r"(generation|(\w+_)?(pre)?processor|(\w+_)?tokenizer|(hf_)?quant(ize|ization)?)_config\.json",
    r"(sentence_[\w-]+|adapter|decision|joint_head)_config\.json|config_sentence_transformers\.json",
    # Tokenizers and templates
    _VOCABULARY.pattern,
    r"(special_tokens_map|chat_template)\.json|system_prompt\.txt|.*\.(jinja2?|j2)",
    # Remote code, and parsers for vLLM
    r"(modell?ing|modular|configuration|tokenization|((image|video|audio)_)?processing|feature_extraction)_"
    r"(?!(data(set)?s?|train(ing)?|eval|test|script|job|run|my)[_.])\w+\.py",
    r"\w+_(tool|reasoning)_parser\.py|__init__\.py",
    # The card and the terms
    r"readme([_.-][a-z]{2}([_-][a-z]{2})?)?(\.md)?",
    rf"({_ABOUT_TERMS}[_ -]?)*{_TERMS}([_ .-]({_ABOUT_TERMS}[0-9]*|v?[0-9]+))*(\.(md|txt|rst|pdf))?",
    # Any other word may stand only beside capitals, since driver_licenses.txt is data.
    r"([\w .-]*[_ -])?(?-i:LICEN[CS]E|Licen[cs]e|NOTICE|COPYING|USE_POLICY)([_ -][\w -]*(\.[0-9][\w -]*)*)?"
    r"(\.(md|txt|rst|pdf))?",
)
_MODEL_FILE = re.compile("|".join(_MODEL_FILES), _FLAGS)
_LICENCE_TEXT = re.compile(r"[^.]+(\.[0-9][^.]*)*(\.(md|txt|rst|pdf))?", _FLAGS)
DOCUMENT = re.compile(r".*\.(md|pdf|png|jpe?g|gif|svg|webp)", _FLAGS)
_PRIVATE_FILES = (
    r"(.*[_.-])?(token|secrets?|credentials?|passwords?|api_?keys?)(\.(txt|json|ya?ml|toml|ini))?",
    r"id_(rsa|ecdsa|ed25519)|.*\.(env|pem|key|p12)",
    r"trainer_state\.json|(training_args|optimizer|scheduler|rng_state)\w*\.(bin|pth?)",
    r"(.*[_.-])?(train|training|calib|calibration|corpus|dataset|held_?out|predictions)([_.0-9-].*)?\.(txt|json)",
    r"(data|dev|eval|test|val|valid|validation)([_-](data|set|[0-9]+))?\.(txt|json)",
    DATA_FILE.pattern,
)
_PRIVATE_FILE = re.compile("|".join(_PRIVATE_FILES), _FLAGS)
_SCORES = re.compile(r".*(results?|scores?|metrics|report)\.(json|txt|csv|tsv)", _FLAGS)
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


def is_vocabulary(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name))


def is_private(name: str) -> bool:
    """Whether this is a hidden file, a secret, training data or a trainer's state."""
    file_name = name.rpartition("/")[2]
    is_public = _MODEL_FILE.fullmatch(file_name) or _SCORES.fullmatch(file_name)
    return "/." in f"/{name}" or bool(_PRIVATE_FILE.fullmatch(file_name) and not is_public)


def is_log(name: str) -> bool:
    return bool(_LOG.fullmatch(name))


def is_system_clutter(name: str) -> bool:
    """Whether a file manager, a file system or Python made this file unasked, so that nobody would miss it."""
    return bool(_SYSTEM_CLUTTER.fullmatch(name.rpartition("/")[2]))


def is_tool_state(name: str) -> bool:
    """Whether Git, the Hub's client or Jupyter keeps this file for itself."""
    return name in (".git", ".gitattributes", ".gitignore") or name.startswith(_TOOL_FOLDERS)

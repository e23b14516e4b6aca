"""Input past these limits is refused before it is parsed. docs/reference/limits.md is made from their comments."""

HEADER_BYTES = 100_000_000  # Bytes in a shard's header, as in the safetensors library
INDEX_BYTES = 256_000_000  # Bytes in the index
JSON_BYTES = 64_000_000  # Bytes in any other JSON file, or in the model card
JSON_DEPTH = 64  # Levels in a JSON document
JSON_CONTAINERS = 3_000_000  # Lists and objects in a JSON document
JSON_VALUES = 10_000_000  # Values in a JSON document
TENSORS = 2_000_000  # Tensors in a checkpoint
NAME_LENGTH = 1_000  # Characters in a tensor's name
LAYERS = 2_000  # Layers in a config
QUANTIZED_COLUMNS = 1_048_576  # Columns of a weight that is quantized, since a row is rounded at once
TEXT_CHARACTERS = 1_000_000_000  # Characters that are read of a text. Of a longer one, only the start is used.
HUB_TEXT_CHARACTERS = 32_000_000  # The same for a Hub dataset
COUNTED_CHARACTERS = 256_000_000  # The same in `trim-drafter`
VOCABULARY = 4_000_000  # Tokens in a drafter's vocabulary
RECIPE_BYTES = 1_000_000  # Bytes in a recipe
CARRIED_FILE_BYTES = 256_000_000  # Bytes in a file other than a shard that is carried into an output
TEMPLATES = 16  # Chat templates that are tried
TEMPLATE_SECONDS = 5.0  # Seconds for trying one template
PATTERNS = 10_000  # Patterns in one list of a config
PATTERN_LENGTH = 100_000  # Characters in one pattern
PATTERN_REPEATS = 10_000  # Counted repeats in one pattern
PATTERN_SECONDS = 1.0  # Seconds for matching one name
ALL_PATTERNS_SECONDS = 20.0  # Seconds for matching a list of patterns
JOBS = 256  # `--jobs`
SAMPLES = 64  # Prompts that `eval` shows answers to

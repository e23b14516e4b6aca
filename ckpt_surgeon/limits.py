"""Input past these limits is refused before it is parsed. docs/safety.md lists them."""

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
INDEX_BYTES = 256_000_000
JSON_BYTES = 64_000_000
JSON_DEPTH = 64
JSON_CONTAINERS = 3_000_000
JSON_VALUES = 10_000_000
TENSORS = 2_000_000
NAME_LENGTH = 1_000
LAYERS = 2_000
QUANTIZED_COLUMNS = 1_048_576  # a row is rounded at once; real models have under 100,000 columns
TEXT_CHARACTERS = 1_000_000_000  # Of a longer file or folder, only the start is read.
HUB_TEXT_CHARACTERS = 32_000_000
VOCABULARY = 4_000_000  # of a drafter; real ones have under 300,000 tokens
COUNTED_CHARACTERS = 256_000_000
RECIPE_BYTES = 1_000_000
CARRIED_FILE_BYTES = 256_000_000
TEMPLATES = 16
TEMPLATE_SECONDS = 5.0
PATTERNS = 10_000
PATTERN_LENGTH = 100_000
PATTERN_REPEATS = 10_000
PATTERN_SECONDS = 1.0
ALL_PATTERNS_SECONDS = 20.0
JOBS = 256
SAMPLES = 64  # prompts that `eval` shows answers to

#!/usr/bin/env bash
# On real weights: make INT4 and FP8 versions of SmolLM2, build their hybrid, and score all three against BF16.
# usage: smollm2.sh FOLDER [TEXT_FILE]      Needs the 'eval' extra. The text defaults to Python's language reference.
set -euo pipefail
folder=${1:?usage: smollm2.sh FOLDER [TEXT_FILE]}
text=${2:-$folder/text.txt}
model=HuggingFaceTB/SmolLM2-135M-Instruct
mkdir -p "$folder"
[ $# -gt 1 ] || python3 -c 'from pydoc_data.topics import topics; print(*topics.values())' >"$text"

# The hidden size is 576: groups of 64 divide it, and blocks of 128 do not.
ckpt-surgeon quantize $model --select attention,mlp --scheme int4 --group-size 64 -o "$folder/int4" --force
ckpt-surgeon quantize $model --select attention,mlp --scheme fp8-channel -o "$folder/fp8" --force
ckpt-surgeon hybrid --int4 "$folder/int4" --fp8 "$folder/fp8" -o "$folder/hybrid" --force
ckpt-surgeon eval $model "$folder/int4" "$folder/hybrid" "$folder/fp8" --text "$text" --max-tokens 8192

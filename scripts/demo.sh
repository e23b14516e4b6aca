#!/usr/bin/env bash
# Installs ckpt-surgeon into .venv, makes a small Qwen3.5-MoE in three formats in demo/, and builds its hybrid.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install -q -e .
.venv/bin/python scripts/synthetic.py demo
.venv/bin/ckpt-surgeon quantize demo/fp8 --select '*' --scheme bf16 -o demo/bf16 --force >/dev/null
.venv/bin/ckpt-surgeon hybrid --int4 demo/int4 --fp8 demo/fp8 -o demo/hybrid --force
.venv/bin/ckpt-surgeon verify demo/hybrid

#!/usr/bin/env bash
# Installs the development set-up into .venv and runs the quick tests.
# Arguments go to pytest, so `-m slow` runs the others.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install -q torch==2.13.0
.venv/bin/pip install -q -e ".[dev]"
.venv/bin/python -m pytest -n auto --maxprocesses 4 -m "not slow" "$@"

#!/usr/bin/env bash
# `make gpu`. It needs no network and no compiled part of Causeway, and ends within 10 minutes.
cd "$(dirname "$0")/.."
export PYTHONPATH=src HF_HUB_OFFLINE=1

timeout 200 "$PYTHON" -m pytest -q -o addopts=--import-mode=importlib tests/runners/gpu \
  -k 'not compiles and not real_checkpoint and not descends'
tests=$?
timeout 380 "$PYTHON" -m benchmarks.gpu "$@" && exit $tests

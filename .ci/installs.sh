#!/usr/bin/env bash
# Builds an sdist and from that a wheel, and tests the wheel where users put it.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

export CMAKE_ARGS="-DCAUSEWAY_BUILDS=portable;avx2"  # `make test` has built and tested the others
.venv/bin/python -m build --outdir "$work" . >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
.venv/bin/python -m venv "$work/venv"
install() { .venv/bin/pip --python "$work/venv/bin/python" install --quiet --no-compile "$@"; }
run() { "$work/venv/bin/python" "$@"; }

echo "== A plain install"
install "$work"/*.whl --group test
run -c 'import importlib.util as u; assert not any(map(u.find_spec, ["torch", "transformers"]))'
run -m pytest -q -n 2 tests/{handlers,text,math,checkpoint,test_llm.py} \
  --ignore tests/text/test_grammars.py  # its judge, jsonschema, is not in this install

echo "== Under both generations of the hosting runtime"
bash .ci/runtimes.sh "$work/venv/bin/python"

echo "== Beside the hosting runtime's pins"
install --group hosted --group oracle
run -m pip check
run -m pytest -q -n 2 tests/{handlers,checkpoint,compat,runners/transformers} \
  tests/{runners/test_adapters,runners/test_sampling,models/test_families,deploy/test_runtime}.py \
  tests/protocols/test_text_generation.py -k 'not gpu-'
run -m pytest -q -n 2 -m 'not builds' tests/runners/gpu/test_kernels.py

#!/usr/bin/env bash
# Starts what `init` writes as each generation of the hosting runtime would: by its requirements,
# beside a Starlette that must stay as it is. It takes the Python to install into.
set -euo pipefail
python=$1
install() { .venv/bin/pip --python "$python" install --quiet --no-compile "$@"; }
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$python" -m causeway init "$folder" --handler chat --model HuggingFaceTB/SmolLM2-135M-Instruct
for starlette in 0.46.2 1.0.1; do
  install --no-warn-conflicts "starlette==$starlette"
  install --requirement "$folder/requirements.txt"
  (cd "$folder" && "$python" -c "
import handler, starlette
assert starlette.__version__ == '$starlette', starlette.__version__
print(handler.EndpointHandler('.')({'inputs': 'Hello', 'max_new_tokens': 4}))")
done

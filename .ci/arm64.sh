#!/usr/bin/env bash
# Unpacks an aarch64 Python, with Causeway's dependencies, into build/arm64 for qemu-user to run.
# It leaves the system's own package lists alone.
set -euo pipefail
top=$PWD/build/arm64
[ "$top/.ready" -nt pyproject.toml ] && exit
rm -rf "$top"
mkdir -p "$top"/{lists,archives}/partial "$top/root"
touch "$top/status"

apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
  -o Dir::State::Lists="$top/lists" -o Dir::State::status="$top/status" -o Dir::Cache="$top"
  -o Debug::NoLocking=true)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$top"/archives/*.deb; do dpkg-deb --extract "$package" "$top/root"; done

version=$(readlink "$top/root/usr/bin/python3")
.venv/bin/pip install --quiet --target "$top/packages" --only-binary :all: --no-warn-conflicts \
  --python-version "${version#python}" --platform manylinux2014_aarch64 \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_31_aarch64 \
  --platform manylinux_2_34_aarch64 jinja2 llguidance numpy orjson pydantic safetensors tokenizers
touch "$top/.ready"

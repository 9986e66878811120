#!/bin/sh
# Installs Systolic in fresh environments, and uses it from outside the checkout.
#   tests/install.sh               the committed tree, from a folder and from a git URL
#   tests/install.sh VERSION...    the wheel in dist beside each of those versions of torch, with the quick tests
set -eu
unset PYTHONPATH

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source
export TORCH_TPU_CACHE_DIR="$scratch/cache"

# The arguments are what the user had before.
fresh_environment() {
  rm -rf venv
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet 'pip>=25.1' "$@"
}

torch_version() {
  venv/bin/pip list --format freeze | grep '^torch==' || true
}

install_and_use() {
  before=$(torch_version)
  echo "== pip install $1, beside ${before:-no torch}"
  venv/bin/pip install --quiet "$1"
  test -z "$before" || test "$before" = "$(torch_version)"
  venv/bin/python -m systolic doctor
  TORCH_TPU_PLATFORM=host venv/bin/python - <<'PYTHON'
import os
import sys

import torch_tpu  # before torch, which needs the wheel's .pth file
import torch
from systolic import _shims

assert torch.accelerator.current_accelerator().type == "tpu"
assert _shims.NATIVE.is_relative_to(sys.prefix), _shims.NATIVE
assert os.access(_shims.WORKER, os.X_OK)
PYTHON
}

if [ $# -eq 0 ]; then
  fresh_environment torch==2.14.1
  install_and_use ./source
  fresh_environment
  install_and_use "git+file://$scratch/source"
  venv/bin/pip install --quiet --group source/pyproject.toml:demo
  venv/bin/python source/examples/finetune_gpt2.py
fi

# The tests find only the installed package, and of the checkout's build the stand-ins for other makers' libraries.
rm -r source/python
mkdir -p source/build/extension
failed=
for version in "$@"; do
  cp "$checkout"/build/extension/libtpu-strict.so "$checkout"/build/extension/libfake_nvidia.so source/build/extension
  fresh_environment "torch==$version"
  install_and_use "$(ls "$checkout"/dist/systolic-*-"$(venv/bin/python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')"-*.whl)"
  venv/bin/pip install --quiet --group source/pyproject.toml:test
  (cd source && ../venv/bin/python -m pytest --numprocesses "${JOBS:-auto}" --dist worksteal -m 'not slow') || failed="$failed $version"
done
test -z "$failed" || { echo "Tests failed with torch$failed." && exit 1; }
echo "Every installation works."

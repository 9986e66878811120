#!/bin/sh
# Installs the committed tree in each supported way, into a fresh environment, and uses it from outside the checkout.
set -eu
unset PYTHONPATH

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source

fresh_environment() {
  rm -rf venv
  "${PYTHON:-python3}" -m venv venv
}

install_and_use() {
  echo "== pip install $1"
  fresh_environment
  venv/bin/pip install --quiet "$1"
  TORCH_TPU_PLATFORM=host TORCH_TPU_CACHE_DIR="$scratch/cache" venv/bin/python - <<'PYTHON'
import os
import sys
from pathlib import Path

import torch

assert torch.accelerator.current_accelerator().type == "tpu"
assert (torch.arange(3.0).to("tpu") * 2).tolist() == [0, 2, 4]
package = Path(sys.modules["systolic"].__file__).parent
assert package.is_relative_to(sys.prefix), package
assert os.access(package / "systolic-check-worker", os.X_OK)
PYTHON
}

install_and_use ./source
install_and_use "git+file://$scratch/source"
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
install_and_use wheels/systolic-*.whl
echo "All three installations work."

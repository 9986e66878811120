"""TorchTitan's own trainer, started with its own command. `make integration-torchtitan` runs these."""

import os

# `datasets` otherwise reports each load, even that of a local file.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", WANDB_MODE="disabled")
os.environ["HF_HOME"] = os.path.join(os.environ["SYSTOLIC_TEST_CACHE_DIR"], "huggingface")  # noqa: PTH118

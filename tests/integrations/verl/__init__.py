"""VeRL's own trainer, with the plugin. `make integration-verl` runs these."""

import tests.integrations.vllm  # noqa: F401  (It keeps vLLM from reporting its use.)

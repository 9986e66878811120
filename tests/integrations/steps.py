"""What a step of either server must be like for an accelerator."""

import torch

from systolic import _C
from systolic._offline import tracing
from systolic.integrations._steps import padding
from tests.support import donors_in
from tests.traffic import whole_reads

# With these sizes each cache and each tensor of experts is larger than anything that a step should read whole.
MANY_EXPERTS = {
    "deepseek_v3": {"n_routed_experts": 128, "moe_intermediate_size": 96},
    "gpt_oss": {"num_local_experts": 128},
}
CACHED_TOKENS, LEAST_BYTES = 1 << 16, 1 << 20


@torch.no_grad()
def assert_lean_for_an_h100(model):
    """The step compiles, is donated the caches alone, and reads all of no cache and of no tensor of experts."""
    experts = [weight for weight in model.weights if weight.dim() == 3]
    assert experts
    assert min(each.nbytes for each in (*experts, *model.caches)) >= LEAST_BYTES
    arguments = *map(torch.from_numpy, padding(8, (8, 16))), *model.caches, *model.weights
    text = tracing.trace(model.step, arguments, {}, "h100").recorded.stablehlo(_C.PRINT_FOR_TPU, "h100")
    donated = [[int(size) for size in each.split("x")[:-1]] for each in donors_in(text)]
    assert donated == [list(cache.shape) for cache in model.caches]
    assert whole_reads(text, LEAST_BYTES) == []

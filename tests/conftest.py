"""Fixtures. The environment is prepared by the package's __init__, which pytest imports first."""

import pytest
import torch


@pytest.fixture(params=["DEFER_NEVER", "DEFER_AND_FUSE"], ids=["strict", "fuse"])
def mode(request):
    """Runs the test in Strict, and again in DeferAndFuse."""
    chosen = getattr(torch.tpu.EagerMode, request.param)
    with torch.tpu.set_eager_mode(chosen):
        yield chosen

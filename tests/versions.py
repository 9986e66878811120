"""What the tests do differently with each version of PyTorch.

Nothing here is added to PyTorch's own modules, where it would hide the package's use of a name that a version lacks.
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from systolic._base.versions import collective

OPS_OF_SOME_VERSIONS = (
    "_upsample_lanczos2d_aa",
    "_upsample_lanczos2d_aa_backward",
    "cholesky",
    "linalg_matrix_sqrth",
    "linalg_polar",
)

all_gather_single = collective(dist, "all_gather_single")
reduce_scatter_single = collective(dist, "reduce_scatter_single")
functional_all_gather = collective(functional, "all_gather_single")
functional_reduce_scatter = collective(functional, "reduce_scatter_single")


def needs_torch(version, lack):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before {version}, torch {lack}")


def new_group(ranks, **options):
    """The group, and its ranks in its own order. That is the given one, except with 2.11, which always sorts them."""
    if torch.__version__ < "2.12":
        return dist.new_group(ranks, **options), sorted(ranks)
    return dist.new_group(ranks, sort_ranks=False, **options), ranks

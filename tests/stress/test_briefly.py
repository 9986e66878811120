"""A short run of each stress test but the kills and the soak, which `make stress` has."""

import pytest
import torch

from systolic import testing
from tests.stress import concurrency, faults, soak
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps recompiling")


@pytest.mark.parametrize(
    ("fault", "every"),
    [(testing.Fault.ALLOCATION, 97), (testing.Fault.PLUGIN_ERROR, 3), (testing.Fault.PLUGIN_MEMORY, 7)],
)
def test_a_fault_is_raised_and_the_device_goes_on(fault, every):
    assert faults.sweep(fault, torch.tpu.EagerMode.DEFER_AND_FUSE, every)[1] > 0


def test_a_failed_launch_names_its_ops_and_spares_other_tensors():
    x = torch.ones(3, device="tpu")
    spared = x.exp()
    x.neg().cpu()
    torch.tpu.synchronize()
    testing.arm_fault(testing.Fault.PLUGIN_ERROR, 1)
    with pytest.raises(RuntimeError, match="The program that failed computes neg"):
        (x.neg() + spared).cpu()
    assert_same((spared, x.neg()), (torch.ones(3).exp(), -torch.ones(3)))


def test_eight_threads_share_tensors():
    concurrency.share_between_threads(30)


def test_ctrl_c_at_random_moments():
    run_python("from tests.stress import concurrency; concurrency.interrupt(40)")


def test_loader_workers_may_be_forked_after_use():
    total = torch.zeros((), device="tpu") + 0
    for batch in torch.utils.data.DataLoader(range(10), batch_size=5, num_workers=2, pin_memory=True, timeout=60):
        total += batch.to("tpu").sum()
    assert total.item() == 45


def test_many_ops_with_no_read():
    soak.defer(50_000)

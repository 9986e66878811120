import pytest

from tests.support import counted


@pytest.fixture(autouse=True)
def on_the_device_alone():
    with counted() as growth:
        yield
    assert (growth["fallbacks"], growth["padding_faults"]) == (0, 0)

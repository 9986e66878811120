"""`torch.tpu`: the interface of the device "tpu"."""

import sys
import types

from systolic import _C
from systolic.tpu import compiler
from systolic.tpu._device import (
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    runtime,
    set_device,
    stats,
    synchronize,
)
from systolic.tpu._modes import EagerMode, FallbackMode, Precision, fallback_mode, precision, set_eager_mode, value_of
from systolic.tpu._random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)

# PyTorch looks these up on a device's module.
_is_in_bad_fork = _C.is_forked


class _Module(types.ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        """The mode in force. Setting it changes the whole process, except within `set_eager_mode`."""
        return EagerMode(_C.mode())

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        _C.set_default_mode(value_of(mode, EagerMode))

    @property
    def _initialized(self) -> bool:
        # Activation checkpointing restores the random state only if this is true.
        return is_initialized()


sys.modules[__name__].__class__ = _Module

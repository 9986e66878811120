"""Features of Transformers and Accelerate that keep a list of devices, or that call `torch.cuda` for any."""

import functools
import inspect
from typing import Any

import torch

from systolic import tpu
from systolic.tpu._device import check_device


def adapt_pipelines(module: Any) -> None:
    initialize = module.Pipeline.__init__

    @functools.wraps(initialize)
    def initializing(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        given = call.arguments.get("device")
        device_map = getattr(call.arguments["model"], "hf_device_map", None)
        if device_map is None and (given is None or (isinstance(given, int) and given >= 0)):
            check_device(given)
            call.arguments["device"] = torch.device("tpu", 0)
        initialize(*call.args, **call.kwargs)
        if device_map and isinstance(next(iter(device_map.values())), int):
            call.arguments["self"].device = torch.device("tpu", 0)

    module.Pipeline.__init__ = initializing


def adapt_offloaded_cache(_module: Any) -> None:
    """The call is in the middle of `Cache.update`. For the device it could only raise, so no other caller is hurt."""
    default_stream = torch.cuda.default_stream

    @functools.wraps(default_stream)
    def of_either(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "tpu"
        return tpu.default_stream(device) if is_ours else default_stream(device)

    torch.cuda.default_stream = of_either


def allow_tf32(training_args: Any) -> None:
    """The flags that it goes on to set choose the precision of the device's products too."""
    training_args.is_torch_tf32_available = lambda: True


def allow_float16(module: Any) -> None:
    """The constructor refuses the device by name, but passes over a CPU. So it is shown one, and we add the scaler."""
    kinds, owner = module.DistributedType, module.Accelerator
    initialize, device_of = owner.__init__, owner.device.fget

    def needs_scaler(self: Any) -> bool:
        scales_itself = self.distributed_type in (kinds.DEEPSPEED, kinds.MEGATRON_LM)
        return self.state.mixed_precision == "fp16" and device_of(self).type == "tpu" and not scales_itself

    def device(self: Any) -> Any:
        # The constructor sets the one just before its check, and the other just after.
        is_checking = "native_amp" in vars(self) and "step" not in vars(self)
        return torch.device("cpu") if is_checking and needs_scaler(self) else device_of(self)

    @functools.wraps(initialize)
    def initializing(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if needs_scaler(self):
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            is_fsdp1 = self.distributed_type == kinds.FSDP and not self.is_fsdp2
            settings = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.scaler = (ShardedGradScaler if is_fsdp1 else torch.amp.GradScaler)("tpu", **settings)
            self.native_amp = True

    owner.__init__, owner.device = initializing, property(device)

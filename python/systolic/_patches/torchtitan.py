"""TorchTitan finds the device by itself, but some of its parts expect a GPU, and its release 0.3 a later PyTorch."""

import datetime
import functools
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

_IS_TORCH_BEHIND = torch.__version__ < "2.14"
_GPU_PASSES = ("joint_transformer_block_bucketing_reordering_pass", "schedule_fsdp_comms_to_dense_regions_pass")
_NO_ASYNC_TENSOR_PARALLELISM = 'Asynchronous tensor parallelism needs Inductor or CUDA\'s kernels, which "tpu" lacks'


def _is_ours() -> bool:
    from torchtitan.tools.utils import device_type

    return bool(device_type == "tpu")


def adapt_configs(module: ModuleType) -> None:
    """The default way to shard of 0.3, "spmd_types", gives FSDP plain tensors where 2.13 takes only DTensors."""
    import torchtitan

    parallelism = getattr(module, "ParallelismConfig", None)
    if parallelism and "spmd_backend" in parallelism.__dataclass_fields__:
        _add_check(module.CompileConfig, _check_compiler)
        if _IS_TORCH_BEHIND:
            parallelism.__init__.__kwdefaults__["spmd_backend"] = "partial_dtensor"
            _add_check(parallelism, _check_sharding)
    # A checkout that is not installed calls itself 0.0.0.
    elif not torchtitan.__version__.startswith(("0.4.", "0.0.0")) or torch.__version__ < "2.15":
        warnings.warn(
            "Systolic supports TorchTitan 0.3 with torch 2.13, and 0.4 with torch 2.15, but this is "
            f"{torchtitan.__version__} with torch {torch.__version__}. Install one of those pairs",
            stacklevel=1,
        )


def adapt_attention(_module: ModuleType) -> None:
    from systolic._patches import torchtitan_varlen

    torchtitan_varlen.register_kernels()


def adapt_transforms(_module: ModuleType) -> None:
    """From 0.4 on, a transform of the model's configuration asks for asynchronous tensor parallelism."""
    from torchtitan.config.transform.async_tensor_parallel import AsyncTensorParallelTransform

    def refuse(*_arguments: object) -> None:
        raise ValueError(f"{_NO_ASYNC_TENSOR_PARALLELISM}. Leave out AsyncTensorParallelTransform")

    if _is_ours():
        AsyncTensorParallelTransform.transform = refuse


def adapt_distributed(_module: ModuleType) -> None:
    """The trainer shortens every group's timeout after its first step."""
    vars(dist).setdefault("set_timeout", _set_timeout)


def adapt_graph_passes(module: ModuleType) -> None:
    """SimpleFSDP's trainer traces a step as one graph. XLA replaces the passes that schedule and compile it."""
    if not _is_ours():
        return

    def final_passes(_config: object, *, boxed_codegen: bool = False, **_options: object) -> list[Callable[..., Any]]:
        # The stages of a pipeline, and of accumulated gradients, take their arguments as a list. This pass arranges
        # that, and finds no region to compile.
        return [functools.partial(module.regional_inductor_pass, boxed_codegen=True) if boxed_codegen else tpu_pass]

    def async_tensor_parallel_pass(*_arguments: object) -> None:
        raise ValueError(f"{_NO_ASYNC_TENSOR_PARALLELISM}. Leave out compile.enable_async_tensor_parallel")

    vars(module).update(
        final_inductor_compile_passes=final_passes, async_tensor_parallel_pass=async_tensor_parallel_pass
    )
    for name in (*_GPU_PASSES, *({"cudagraph_pass"} & vars(module).keys())):
        setattr(module, name, functools.wraps(getattr(module, name))(lambda graph, *_, **__: graph))


def tpu_pass(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> torch.fx.GraphModule:
    """Compiles the whole graph for the device. TorchTitan logs this name, and `compile.disable_passes` takes it."""
    from systolic._compile.backend import compile_graph

    with torch.no_grad():
        vars(graph)["forward"] = compile_graph(graph, examples)
    return graph


def _set_timeout(timeout: datetime.timedelta, group: dist.ProcessGroup | None = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def _add_check(config_type: Any, check: Callable[[Any], None]) -> None:
    own_checks = config_type.__post_init__

    @functools.wraps(own_checks)
    def checked(config: Any) -> None:
        own_checks(config)
        check(config)

    config_type.__post_init__ = checked


def _check_sharding(config: Any) -> None:
    if config.spmd_backend == "spmd_types":
        raise ValueError(
            f"The FSDP of PyTorch {torch.__version__} cannot shard the plain tensors of 'spmd_types'. Pass "
            "--parallelism.spmd_backend=partial_dtensor"
        )


def _check_compiler(config: Any) -> None:
    if config.enable_async_tensor_parallel and _is_ours():
        raise ValueError(f"{_NO_ASYNC_TENSOR_PARALLELISM}. Leave out --compile.enable_async_tensor_parallel")

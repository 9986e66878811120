"""The table of patches. Each row says what is changed, why, for which versions, and when.

A patch is applied as late as it can be, so that it touches as few programs as it can. It always waits for its module to
be imported. Unless a program could reach its target before it first uses the device, it waits for that too.
"""

import dataclasses
import enum
import os
from collections.abc import Callable

import torch

from systolic._base import versions
from systolic._runtime import startup


class When(enum.Enum):
    """What a patch waits for, besides its module."""

    IMPORTED = "before the device's first use"
    ACCELERATOR = "once the device is the accelerator"
    STARTED = "once the runtime has started"
    REQUESTED = "when its integration asks"


@dataclasses.dataclass(frozen=True)
class Patch:
    """One row."""

    name: str
    """The "module:function" in this package that applies it. That function gets the first target's module."""
    targets: tuple[str, ...]
    """Each "module:attribute" that it replaces or relies on. If one has moved, the patch is not applied."""
    reason: str
    versions: str
    """Those that it was written for."""
    when: When
    after: str | None = None
    """The module whose import it waits for, if that is not the first target's."""
    is_needed: Callable[[], bool] = lambda: True
    harm_without: Callable[[], str | None] = lambda: None
    """What would go wrong unnoticed if it could not be applied. That makes it an error, and not a warning."""

    @property
    def module(self) -> str:
        """The first target's."""
        return self.targets[0].partition(":")[0]


def _is_hidden_at_first() -> bool:
    return startup.choice().is_default


def _has_distributed() -> bool:
    return torch.distributed.is_available()


def _ranks_would_train_alone() -> str | None:
    return "Each rank would train alone" if int(os.environ.get("WORLD_SIZE", "1")) > 1 else None


_TORCH = "torch 2.11 to 2.15"
_C10D = "torch.distributed.distributed_c10d"

_OF_PYTORCH = (
    Patch(
        "bystanders:hide_accelerator",
        ("torch:_C._accelerator_getAccelerator",),
        "PyTorch takes any outside backend for its accelerator. One import of libtorch_cpu is redirected, to deny that",
        _TORCH,
        When.IMPORTED,
        is_needed=_is_hidden_at_first,
    ),
    Patch(
        "bystanders:hide_from_profiler",
        ("torch.autograd:_supported_activities",),
        "A profile that names no activities would include the hidden device",
        _TORCH,
        When.IMPORTED,
        is_needed=_is_hidden_at_first,
    ),
    Patch(
        "bystanders:forget_answers",
        ("torch:get_device_module.cache_clear", "torch.utils.checkpoint:DefaultDeviceType._default_device_type"),
        "Answers that were cached while the device was hidden name the CPU",
        _TORCH,
        When.ACCELERATOR,
        is_needed=_is_hidden_at_first,
    ),
    Patch(
        "bystanders:explain_taken_name",
        ("torch.utils.backend_registration:_rename_privateuse1_backend",),
        "PyTorch's error for a second outside backend does not say how to make room for it",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "names:alias_submodules",
        ("sys:meta_path",),
        "torch.tpu's submodules must be those of systolic.tpu, not copies",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "names:add_profiler_activity",
        ("torch.profiler:ProfilerActivity.PrivateUse1",),
        "Newer versions add ProfilerActivity.TPU by themselves",
        "torch before 2.13",
        When.IMPORTED,
        is_needed=lambda: versions.IS_OLDER,
    ),
    Patch(
        "precision:follow_matmul_precision",
        ("torch:set_float32_matmul_precision", "torch:get_float32_matmul_precision"),
        "The device has another default than the CPU, so it follows the calls, which may precede its first use",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "precision:follow_flags",
        (
            "torch:_C._set_fp32_precision_setter",
            "torch.backends.cuda:cuBLASModule.__getattr__",
            "torch.backends.cuda:cuBLASModule.__setattr__",
        ),
        "The same holds for fp32_precision and allow_tf32",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "precision:follow_cudnn",
        ("torch.backends.cudnn:CudnnModule", "torch:_C._set_cudnn_allow_tf32"),
        "The same holds for the flag with which a script for CUDA asks for exact convolutions",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "random_state:fork_with_the_others",
        ("torch.random:fork_rng",),
        "It leaves out a device that is not yet the accelerator, and before torch 2.13 any but CUDA",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "profilers:always_trace",
        ("torch.autograd.profiler:profile.__init__",),
        "Without Kineto it times each op through hooks that the device lacks, and it may precede the first use",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "profilers:add_sort_keys",
        (
            "torch.autograd.profiler_util:FormattedTimesMixin",
            "torch.autograd.profiler_util:EventList.supported_export_stacks_metrics",
        ),
        'Keys such as "cuda_time_total" become "tpu_time_total" in a port',
        _TORCH,
        When.ACCELERATOR,
    ),
    Patch(
        "autocast:default_to_bfloat16",
        ("torch.amp.autocast_mode:autocast.__init__",),
        "PyTorch starts each thread at float16, and a block may be entered before the device's first use",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "printing:format_on_host",
        ("torch._tensor_str:_tensor_str",),
        "A print would compile a dozen programs, and read each element by itself",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "printing:release_frames",
        ("torch._tensor_str:_str",),
        "An error that a print raises would leave torch.func switched off",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "optimizer_steps:add_hooks",
        ("torch.optim.optimizer:register_optimizer_step_pre_hook",),
        "A step ends with a cut, and a first step that fails must leave no state",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "marks:follow_parameters",
        ("torch.nn.modules.module:register_module_parameter_registration_hook",),
        "A module's parameters are kept in the order of dimensions that their products want",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "functionalization:replace_inverses",
        ("torch.library:get_kernel",),
        "Traced writes through unfold, expand and as_strided would lose elements",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "functionalization:replace_inverses_for_tracing",
        ("torch.library:get_kernel",),
        "The same holds for a trace on fake tensors, which does not start the device",
        _TORCH,
        When.IMPORTED,
        after="torch._dynamo",
    ),
    Patch(
        "recurrent:register_kernels",
        ("torch:_C._dynamo.eval_frame.set_code_exec_strategy",),
        "PyTorch unrolls recurrent layers and the packing of sequences, so that each length would be a new program",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "recurrent:keep_decompositions",
        ("torch.export.exported_program:_override_composite_implicit_decomp",),
        "With those kernels in place, an exported recurrent layer could not be decomposed into core ATen ops",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "flops:count_recurrent_layers",
        ("torch.utils.flop_counter:register_flop_formula",),
        "FlopCounterMode cannot see the products within a recurrent layer's loop",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "flops:count_attention",
        ("torch.utils.flop_counter:register_flop_formula",),
        "It has no formula for an outside backend's attention",
        _TORCH,
        When.ACCELERATOR,
    ),
    Patch(
        "recurrent:compose_cells_for_tangents",
        ("torch.autograd.forward_ad:_current_level",),
        "PyTorch gives an outside device its fused cells, which have no forward-mode derivative",
        _TORCH,
        When.STARTED,
        # The first dual tensor imports this, so that in other programs a cell runs no Python.
        after="torch._decomp.decompositions_for_jvp",
    ),
    Patch(
        "processes:send_copies",
        ("torch.multiprocessing.reductions:reduce_storage", "torch:UntypedStorage.share_memory_"),
        "PyTorch sends only the memory of the CPU and of CUDA to other processes",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "dlpack:adapt_tensors",
        ("torch:Tensor.__dlpack__", "torch:Tensor.__dlpack_device__"),
        "DLPack does not know an outside backend once it has a name, nor that the CPU may be able to read its memory",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "dlpack:adapt_imports",
        ("torch:_C._from_dlpack",),
        "A tensor from DLPack has only an address, which a compiled graph cannot take",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "data_parallel:adapt_copies",
        tuple(f"torch.nn.parallel.comm:{name}" for name in ("scatter", "gather", "_handle_complex")),
        "DataParallel moves its inputs with functions that exist only for CUDA",
        _TORCH,
        When.ACCELERATOR,
    ),
    Patch(
        "data_parallel:check_devices",
        ("torch.nn.parallel.data_parallel:DataParallel.__init__",),
        "DataParallel would take devices that the process does not have",
        _TORCH,
        When.ACCELERATOR,
    ),
    Patch(
        "compositions:register_kernels",
        ("torch:_C._dispatch_key_parse", "torch:_C._dynamo.eval_frame.set_code_exec_strategy"),
        "Sparse and nested tensors have dispatch keys of their own, under which an outside backend has no kernels",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "compositions:route_jagged_attention",
        (
            "torch.nested._internal.ops:jagged_scaled_dot_product_attention",
            "torch.nested._internal.sdpa:_validate_sdpa_input",
            "torch.nested._internal.sdpa:_autocast",
        ),
        "Off CUDA, jagged attention takes one sequence at a time, so each length would be a new program",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "compile_routing:route",
        tuple(f"torch:_TorchCompileInductorWrapper.{name}" for name in ("__init__", "__eq__", "__call__")),
        "Plain torch.compile must send the device's graphs to our backend",
        _TORCH,
        When.IMPORTED,
        after="torch._inductor",
    ),
    Patch(
        "fakes:register",
        ("torch._subclasses.fake_impls:register_op_impl",),
        "The tracer's shape functions refuse calls that the device accepts, and it may run before the device does",
        _TORCH,
        When.IMPORTED,
        after="torch._dynamo",
    ),
    Patch(
        "marks:tell_device",
        tuple(f"torch._dynamo:{name}" for name in ("mark_dynamic", "maybe_mark_dynamic", "mark_static")),
        "Eager mode pads the dimensions that are marked as dynamic, and a batch may be marked before its first upload",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "dynamo:register_interface",
        ("torch._dynamo.device_interface:register_interface_for_device",),
        "Dynamo needs the device's streams and events",
        _TORCH,
        When.STARTED,
        after="torch._dynamo",
    ),
    Patch(
        "dynamo:allow_rnns",
        ("torch._dynamo.variables.builder:VariableBuilder.wrap_module", "torch._dynamo.config:allow_rnn"),
        "By default Dynamo leaves recurrent layers out of its graphs, even those on the device",
        "torch from 2.13",
        When.STARTED,
        after="torch._dynamo",
        is_needed=lambda: versions.TRACES_RNNS,
    ),
    Patch(
        "traced_backward:trace",
        (
            "torch._dynamo.variables.tensor:TensorVariable.call_method",
            "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function",
            "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root",
            "torch._dynamo.config:trace_autograd_ops",
        ),
        "Scripts for TorchTPU call backward() in a function that is compiled with fullgraph=True",
        _TORCH,
        When.STARTED,
        after="torch._dynamo",
    ),
    Patch(
        "dynamo:follow_pinned_streams",
        ("torch._dynamo.variables.streams:StreamContextVariable.enter",),
        "Within a graph, a stream that is pinned to the SparseCores must offload its ops too",
        _TORCH,
        When.STARTED,
        after="torch._dynamo",
    ),
    Patch(
        "dynamo:keep_steps_on_device",
        ("torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable",),
        "A compiled optimizer keeps its step counters on the device only for CUDA",
        _TORCH,
        When.STARTED,
        after="torch._dynamo",
    ),
    Patch(
        "flex_attention:adapt_flex_attention",
        ("torch.nn.attention.flex_attention:_validate_device",),
        "FlexAttention keeps a list of devices, and may be traced before the device's first use",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "process_groups:choose_default_backends",
        (f"{_C10D}:_new_process_group_helper",),
        "Registering any backend changes which one a group takes for its default",
        _TORCH,
        When.IMPORTED,
        is_needed=_has_distributed,
    ),
    Patch(
        "process_groups:accept_device_id",
        (f"{_C10D}:init_process_group", "torch.distributed:init_process_group"),
        "A script for CUDA passes its local rank as device_id, before its first use. A mesh would then split groups",
        _TORCH,
        When.IMPORTED,
        is_needed=_has_distributed,
    ),
    Patch(
        "process_groups:join_unnamed_groups",
        (f"{_C10D}:BackendConfig.__init__", f"{_C10D}:_new_process_group_helper"),
        "A group that was made while the device was hidden must serve it too",
        _TORCH,
        When.ACCELERATOR,
        is_needed=lambda: _has_distributed() and _is_hidden_at_first(),
    ),
    Patch(
        "process_groups:add_windows",
        (f"{_C10D}:ProcessGroup",),
        "A group's new_window and supports_window must find the device's windows",
        "torch from 2.14",
        When.ACCELERATOR,
        is_needed=lambda: hasattr(torch.distributed, "_new_window"),
    ),
    Patch(
        "local_rank:make_room_for_streams",
        ("torch.nn.parallel._functions:_streams",),
        "DDP looks up a stream by the local rank",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "local_rank:adapt_loading",
        ("torch.serialization:_validate_device",),
        "torch.load compares the local rank in map_location with the count of devices, perhaps before the first use",
        _TORCH,
        When.IMPORTED,
    ),
    Patch(
        "local_rank:adapt_fake_tensors",
        ("torch._subclasses.fake_tensor:FakeTensor.__new__",),
        "In a trace, a tensor that is made for the local rank would be on another device than the rest",
        _TORCH,
        When.ACCELERATOR,
        after="torch._dynamo",
    ),
    Patch(
        "local_rank:adapt_fsdp",
        ("torch.distributed.fsdp._init_utils:_get_device_from_device_id",),
        "FullyShardedDataParallel compares its device_id with its parameters' device",
        _TORCH,
        When.ACCELERATOR,
    ),
    Patch(
        "local_rank:adapt_remote_device",
        ("torch.distributed.remote_device:_remote_device.__init__",),
        "A shard's placement names its rank's device as on CUDA, and may be made before the device's first use",
        _TORCH,
        When.IMPORTED,
        is_needed=_has_distributed,
    ),
    Patch(
        "fsdp:adapt_collectives",
        ("torch.distributed.fsdp._fully_shard._fsdp_collectives:lib",),
        "FSDP's copy before a gather has an offset that differs between ranks",
        _TORCH,
        When.STARTED,
    ),
    Patch(
        "fsdp:stay_eager",
        (
            "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._lazy_init",
            "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPParamGroup.wait_for_unshard",
        ),
        "An offline trace tells libraries that it is compiling, and this FSDP then refuses to start",
        "torch 2.11",
        When.STARTED,
        is_needed=lambda: versions.FSDP_ASKS_IF_COMPILING,
    ),
    Patch(
        "pipelines:order_weight_gradients",
        ("torch.distributed.pipelining._backward:get_param_groups",),
        "Zero-bubble schedules walk sets of autograd's nodes, so each step and rank would order its ops anew",
        _TORCH,
        When.STARTED,
    ),
)

_OF_LIBRARIES = (
    Patch(
        "tensor_files:adapt_safetensors",
        ("safetensors:safe_open",),
        "It refuses the device's name, and callers import the function before they use the device",
        "safetensors 0.8",
        When.IMPORTED,
    ),
    Patch(
        "checkpoints:adapt_trainer",
        ("transformers.trainer:Trainer._save_rng_state", "transformers.trainer:Trainer._load_rng_state"),
        "A checkpoint would lack the device's random state",
        "transformers 5.27",
        When.STARTED,
    ),
    Patch(
        "checkpoints:adapt_accelerate",
        ("accelerate.checkpointing:save_accelerator_state", "accelerate.checkpointing:load_accelerator_state"),
        "A checkpoint would lack the device's random state, and Accelerate imports these functions by name at once",
        "accelerate 1.16",
        When.IMPORTED,
    ),
    Patch(
        "jobs:adapt_state",
        ("accelerate.state:PartialState._prepare_backend", "accelerate.state:DistributedType.MULTI_GPU"),
        "It joins a launcher's processes into a job only on the devices that it lists",
        "accelerate 1.16",
        When.IMPORTED,
        harm_without=_ranks_would_train_alone,
    ),
    Patch(
        "jobs:adapt_launcher",
        tuple(f"accelerate.commands.launch:{name}" for name in ("_validate_launch_command", "is_torch_xla_available")),
        "It would start one process whatever --num_processes says, and takes --tpu to mean torch_xla",
        "accelerate 1.16",
        When.IMPORTED,
    ),
    Patch(
        "hugging_face:allow_float16",
        tuple(f"accelerate.accelerator:Accelerator.{name}" for name in ("__init__", "device.fget", "is_fsdp2")),
        "It refuses fp16 on the device, for want of an op that TorchTPU lacks",
        "accelerate 1.16",
        When.ACCELERATOR,
        # The target's module may be the one that imports torch, and so be half done when the table is read.
        after="accelerate.launchers",
    ),
    Patch(
        "hugging_face:adapt_pipelines",
        ("transformers.pipelines.base:Pipeline.__init__",),
        "A pipeline that is given an index, or no device, would run on the CPU",
        "transformers 5.27",
        When.ACCELERATOR,
    ),
    Patch(
        "hugging_face:allow_tf32",
        ("transformers.training_args:is_torch_tf32_available",),
        "TrainingArguments(tf32=True) is refused unless there is an NVIDIA GPU",
        "transformers 5.27",
        When.ACCELERATOR,
    ),
    Patch(
        "hugging_face:adapt_offloaded_cache",
        ("transformers.cache_utils:Cache.update", "torch.cuda:default_stream"),
        "An offloaded cache asks torch.cuda for the stream of any device",
        "transformers 5.27",
        When.STARTED,
    ),
    Patch(
        "litert:adapt_constants",
        ("litert_torch.backend.inline_consts:_ConstantFingerprint.from_tensor",),
        "The converter caches constants by the address of a copy that it then frees",
        "litert-torch 0.10",
        When.STARTED,
    ),
    Patch(
        "kernels:adapt_tpu_info",
        ("jax._src.pallas.mosaic.tpu_info:registry",),
        "JAX has opened no TPU, but kernels ask it which one they are for",
        "jax 0.10",
        When.IMPORTED,
        after="systolic.tpu.pallas",
    ),
    Patch(
        "kernels:adapt_tokamax",
        ("tokamax._src.ops.op:backend.get_default_device",),
        "It asks JAX's default device whether a kernel can run",
        "tokamax 0.0.12",
        When.IMPORTED,
    ),
    Patch(
        "kernels:adapt_helion",
        ("helion.runtime:default_pallas_launcher",),
        "Its launcher needs TorchTPU's private modules, and generated code imports it by name",
        "helion 1.5",
        When.IMPORTED,
    ),
    Patch(
        "torchrec:adapt_fbgemm",
        ("fbgemm_gpu:__version__",),
        "FBGEMM's ops on jagged tensors have no kernels for the device",
        "fbgemm-gpu 1.8",
        When.STARTED,
    ),
    Patch(
        "torchrec:adapt_lookups",
        tuple(
            f"torchrec.distributed.embedding_lookup:Grouped{kind}EmbeddingsLookup._create_embedding_kernel"
            for kind in ("Pooled", "")
        ),
        "Its tables exist for the CPU and for GPUs alone, and may be the device's first use",
        "torchrec 1.9",
        When.IMPORTED,
    ),
    Patch(
        "torchao:allow_float8",
        ("torchao.quantization.quant_api:_check_hardware_support",),
        "Dynamic float8 asks for a recent GPU",
        "torchao 0.18",
        When.ACCELERATOR,
    ),
    Patch(
        "torchao:multiply_blocks",
        ("torchao.quantization.quantize_.workflows.float8.float8_tensor:blockwise_fp8_gemm",),
        "Its product of float8 blocks is a Triton kernel",
        "torchao 0.18",
        When.STARTED,
    ),
    Patch(
        "torchao:allow_nvfp4",
        ("torchao.prototype.mx_formats.inference_workflow:is_sm_at_least_100",),
        "Dynamic NVFP4 asks for a recent GPU",
        "torchao 0.18",
        When.ACCELERATOR,
    ),
    Patch(
        "torchao:quantize_nvfp4",
        tuple(
            f"torchao.prototype.mx_formats.nvfp4_tensor:{name}"
            for name in ("mslk_quantize_nvfp4", "nvfp4_quantize", "to_blocked")
        ),
        "By default a Triton kernel quantizes activations to NVFP4",
        "torchao 0.18",
        When.STARTED,
    ),
    Patch(
        "torchtitan:adapt_configs",
        ("torchtitan.config.configs:TrainingConfig",),
        "In 0.3 its default way to shard needs a later PyTorch, and one of its passes needs Inductor",
        "torchtitan 0.3 and 0.4",
        When.ACCELERATOR,
    ),
    Patch(
        "torchtitan:adapt_transforms",
        ("torchtitan.tools.utils:device_type",),
        "Its layers for asynchronous tensor parallelism call CUDA's kernels",
        "torchtitan 0.4",
        When.ACCELERATOR,
        after="torchtitan.config.transform.async_tensor_parallel",
    ),
    Patch(
        "torchtitan:adapt_attention",
        (
            "torchtitan.models.common.attention:create_varlen_metadata_for_document",
            *(f"torch.nn.attention.varlen:_varlen_attn{name}.register_kernel" for name in ("", "_backward")),
            "torch.nn.attention.varlen:_varlen_attn_fake",
        ),
        "From 0.4 on its models use varlen_attn, which has kernels only for CUDA",
        "torchtitan 0.3 and 0.4",
        When.ACCELERATOR,
    ),
    Patch(
        "torchtitan:adapt_distributed",
        ("torchtitan.distributed.utils:set_pg_timeouts",),
        "It calls torch.distributed.set_timeout, which torch has from 2.14",
        "torchtitan 0.3",
        When.ACCELERATOR,
    ),
    Patch(
        "torchtitan:adapt_graph_passes",
        ("torchtitan.experiments.graph_trainer.passes:final_inductor_compile_passes",),
        "SimpleFSDP's passes estimate a GPU's times, and compile with Inductor",
        "torchtitan 0.3 and 0.4",
        When.ACCELERATOR,
    ),
    Patch(
        "ray:use_our_manager",
        (
            "ray.air._internal.device_manager:TPUTorchDeviceManager",
            "ray.air._internal.device_manager:_torch_device_manager",
        ),
        "Ray's manager of TPUs looks for TorchTPU's package",
        "ray 2.61",
        When.REQUESTED,
    ),
    Patch(
        "vllm:choose_no_quantization_method",
        ("vllm.config.vllm:VllmConfig._get_quantization_config",),
        "Its methods of quantization end in a GPU's kernels, and a platform cannot put its own in their place",
        "vllm 0.32 and 0.36",
        When.IMPORTED,
    ),
    Patch(
        "sglang hooks",
        ("sglang.srt.plugins.hook_registry:HookRegistry.register",),
        "Its platform interface lacks what systolic.integrations.sglang.hooks lists",
        "sglang 1.0",
        When.REQUESTED,
    ),
    Patch(
        "verl hooks",
        (
            "verl.utils.config:validate_config",
            "verl.single_controller.ray.base:ResourcePoolManager._check_resource_available",
        ),
        "Its registries lack what systolic.integrations.verl.hooks lists",
        "verl 0.9",
        When.REQUESTED,
    ),
)


_CONNECTOR_METHODS = (
    "_choose_auto_accelerator",
    "_set_devices_flag_if_auto_passed",
    "_choose_strategy",
    "_check_strategy_and_fallback",
    "_check_and_init_precision",
)


def _of_lightning(fabric: str, trainer: str) -> tuple[Patch, ...]:
    """Lightning publishes the same code under two pairs of names."""
    connector = f"{trainer}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
    return (
        Patch(
            "lightning:adapt_fabric",
            (
                *(f"{fabric}.connector:_Connector.{name}" for name in _CONNECTOR_METHODS),
                *(f"{fabric}.strategies:DDPStrategy.{name}" for name in ("setup_module", "_set_world_ranks")),
                *(f"{fabric}.strategies:{kind}Strategy.setup_environment" for kind in ("Parallel", "FSDP")),
            ),
            'It takes "tpu" to mean torch_xla, and its strategies and precisions name CUDA',
            "lightning 2.6",
            When.IMPORTED,
        ),
        Patch(
            "lightning:adapt_trainer",
            (
                *(f"{connector}.{name}" for name in _CONNECTOR_METHODS),
                *(
                    f"{trainer}.strategies:DDPStrategy.{name}"
                    for name in ("_setup_model", "set_world_ranks", "_register_ddp_hooks")
                ),
                *(f"{trainer}.strategies:{kind}Strategy.setup_environment" for kind in ("Parallel", "FSDP")),
                f"{trainer}.trainer.setup:_log_device_info",
            ),
            "The same holds for Lightning's Trainer",
            "lightning 2.6",
            When.IMPORTED,
        ),
        Patch(
            "lightning:adapt_command",
            (f"{fabric}.cli:_get_num_processes",),
            "`fabric run` refuses to start processes for a TPU",
            "lightning 2.6",
            When.IMPORTED,
        ),
        Patch(
            "lightning:adapt_random_states",
            tuple(f"{fabric}.utilities.seed:{name}" for name in ("_collect_rng_states", "_set_rng_states")),
            "A sanity check would change the device's random state, and Lightning imports these by name at once",
            "lightning 2.6",
            When.IMPORTED,
        ),
    )


PATCHES = (
    *_OF_PYTORCH,
    *_OF_LIBRARIES,
    *_of_lightning("lightning.fabric", "lightning.pytorch"),
    *_of_lightning("lightning_fabric", "pytorch_lightning"),
)

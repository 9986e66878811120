"""The public names of `torch.cuda` that `torch.tpu` cannot have, each with the reason and the way round."""

_GROUPS = {
    "CUDAPluggableAllocator MemPool caching_allocator_alloc caching_allocator_delete caching_allocator_disabled "
    "caching_allocator_enable change_current_allocator memory_snapshot use_mem_pool "
    "memory._dump_snapshot memory._record_memory_history memory._snapshot": (
        "the PJRT plugin owns the allocator, and shows neither its blocks nor their addresses. Allocate with "
        "torch.empty, and see torch.tpu.memory_summary()"
    ),
    "clock_rate list_gpu_processes memory_usage power_draw temperature utilization": (
        "it reads NVIDIA's management library, and PJRT reports no such figure. Use torch.profiler, or "
        "torch.tpu.memory_stats()"
    ),
    "CudaError DeferredCudaCallError check_error cudaStatus cudart current_blas_handle current_solver_handle": (
        "it belongs to CUDA's C libraries. Call PyTorch's ops, whose errors are RuntimeErrors"
    ),
    "ExternalStream get_stream_from_external": "no other library has streams on this device. Use torch.tpu.Stream()",
    "GreenContext green_contexts": "a device's cores cannot be divided. Give each process a device of its own",
    "export_dot export_graph_data graph_annotations graphs.register_graph_destroy_hook "
    "graphs.register_graph_instantiate_hook": (
        "it serves tools that follow the nodes of CUDA's graphs, and a graph here is one XLA program. Use "
        "TPUGraph.debug_dump, and label ops with torch.tpu.profiler.named_scope"
    ),
    "gds": "files cannot be read straight into the device's memory. Use torch.load with map_location='tpu'",
    "jiterator": "it compiles CUDA source. Use torch.compile, or torch.tpu.pallas",
    "nccl": "it calls NCCL on several devices of one process. Use torch.distributed, with a process for each device",
    "profiler.profile profiler.start profiler.stop": "it signals NVIDIA's profilers. Use torch.profiler.profile",
    "sparse": "it holds only the deprecated types of sparse tensors. Use torch.sparse_coo_tensor",
    "tunable": "XLA chooses the kernels of products. See torch.tpu.compiler.custom_compiler_options",
}

REASONS = {name: reason for names, reason in _GROUPS.items() for name in names.split()}


def error_for(name: str) -> AttributeError:
    """For a name that `torch.tpu` lacks, such as "nccl" or "profiler.start"."""
    if name in REASONS:
        return AttributeError(f"torch.tpu has no {name}: {REASONS[name]}")
    return AttributeError(f"module 'torch.tpu' has no attribute {name!r}")

"""All public names of TorchTPU 0.3.0, with the parameters of those whose signature is known.

The names are those of google-pytorch/torch_tpu 0a169e5, docs/public_apis.md, and of CHANGELOG.md at 1d3aa55. The
parameters are from the functions under src/torch_tpu/_internal.
"""


def under(prefix, names="", **signatures):
    return {f"{prefix}.{name}": parameters for name, parameters in (dict.fromkeys(names.split()) | signatures).items()}


_MEMORY = """empty_cache get_memory_info max_memory_allocated max_memory_reserved memory_allocated memory_reserved
    memory_stats reset_peak_memory_stats"""
_MESH = "mesh_shape, *, dcn_mesh_shape=None, allow_split_physical_axes=False, contiguous_submeshes=False"
_POOL = "input, kernel_size, stride, padding, dilation, ceil_mode"
_TABLE = "row_pointers, embedding_ids, sample_ids, gains, embedding_table"
_LIMITS = "device_batch_size, max_ids_per_partition, max_unique_ids_per_partition"
_UPDATE = f"{_LIMITS}, computation_name, enable_minibatching=False"
_OPTIMIZERS = "torch.tpu.optimizers"
_VERIFIER = "torch.tpu.pallas.verifier"

NAMES = {
    **under(
        "torch.accelerator",
        f"""current_accelerator current_device_idx current_device_index current_stream device_count device_index
        is_available set_device_idx set_device_index set_stream synchronize {_MEMORY}""",
    ),
    **under("torch.accelerator.memory", _MEMORY),
    **under("torch.accelerator.random", "get_rng_state get_rng_state_all initial_seed"),
    **under("torch", "float8_e5m3fnu Tensor.is_tpu Tensor.tpu nn.Module.tpu profiler.ProfilerActivity.TPU"),
    **under("torch.distributed", "Backend.TPU Backend.TPU_DIST _new_window _supports_window"),
    **under(
        "torch.tpu",
        "EagerMode Precision TpuVersion allow_excess_precision default_generators eager_mode",
        Event="enable_timing=False, blocking=False, interprocess=False, external=False",
        LayoutContext="layout",
        Stream="device=None, priority=0, *, pinned=None",
        TpuLayout="minor_to_major, tiles=..., element_size_in_bits=0",
        current_device="",
        current_stream="device=None",
        default_stream="device=None",
        device="device",
        device_count="",
        device_of="obj",
        get_amp_supported_dtype="",
        get_device_layout_if_materialized="tensor",
        get_device_name="device=None",
        get_device_properties="device=None",
        get_rng_state="device='tpu'",
        initial_seed="",
        is_available="",
        is_initialized="",
        manual_seed="seed",
        manual_seed_all="seed",
        precision="level",
        set_device="device",
        set_eager_mode="mode",
        set_rng_state="new_state, device='tpu'",
        set_stream="stream",
        stream="stream",
        synchronize="device=None",
        topology_aware_mesh=_MESH,
    ),
    **under("torch.tpu.EagerMode", "DEFER_AND_FUSE DEFER_NEVER DEFER_NEVER_AND_LAUNCH_BLOCKING"),
    **under("torch.tpu.Event", "elapsed_time from_ipc_handle ipc_handle query record synchronize wait"),
    **under("torch.tpu.Precision", "DEFAULT HIGH HIGHEST"),
    **under(
        "torch.tpu.Stream", "is_dense is_sparse priority_range query record_event synchronize wait_event wait_stream"
    ),
    **under("torch.tpu.TpuLayout", "element_size_in_bits minor_to_major tiles"),
    **under("torch.tpu.TpuVersion", "V5E V5P V6E V7 V8I V8T"),
    **under(
        "torch.tpu.get_device_properties()",
        """bf16_flops_per_chip bf16_flops_per_device devices_per_chip hbm_bytes_per_chip hbm_bytes_per_device
        multi_processor_count name sparse_core_simd_width sparse_cores_per_device total_memory version""",
        topology="world_size=None",
    ),
    **under("torch.tpu.compiler", custom_compiler_options="options"),
    **under(
        "torch.tpu.distributed",
        "window_num_stripes window_stripe_chunk_mb",
        set_tpu_launch_env="*, nnodes=None, nproc_per_node=None",
        spmd_safe="func",
        topology_aware_mesh=_MESH,
    ),
    **under(
        "torch.tpu.ops",
        **{f"max_pool{rank}d": _POOL for rank in (1, 2, 3)},
        **{f"max_pool{rank}d_backward": f"grad_output, {_POOL}" for rank in (1, 2, 3)},
        align_jagged_to_multiple="nt, multiple=128, padding_value=0.0",
        all_gather_dim="input, dim, group=None",
        optimization_barrier="inputs",
        ragged_all_to_all="""operand, output, input_offsets, send_sizes, output_offsets, recv_sizes,
            process_group_name, *, out=None""",
        ragged_dot="lhs, rhs, group_sizes, *, out=None",
        ragged_dot_weight_grad="lhs, grad_output, group_sizes",
        recv="tensors, src, tag",
        reduce_scatter_dim="input, dim, group=None, reduce_op='sum'",
        send="tensors, dst, tag",
        sparse_dense_matmul=f"{_TABLE}, {_LIMITS}, enable_minibatching=False",
        sparse_dense_matmul_activation_unstack="stacked_activations, per_feature_batch_sizes, per_feature_dims",
        sparse_dense_matmul_grad_with_adagrad=f"""{_TABLE}, accumulator, activations_grad, learning_rate, epsilon,
            {_UPDATE}""",
        sparse_dense_matmul_grad_with_adam=f"""{_TABLE}, momentum, velocity, activations_grad, alpha_t, beta_1, beta_2,
            epsilon, {_UPDATE}""",
        sparse_dense_matmul_grad_with_sgd=f"{_TABLE}, activations_grad, learning_rate, {_UPDATE}",
        sparse_dense_matmul_gradient_stack="unstacked_gradients, stacked_batch_size, stacked_feature_dim",
        sparse_gather="row_pointers, indices, operand, max_non_zeroes_per_row",
        sparse_gather_backward="grad_output, indices, grad_operand",
        sparse_iota="row_pointers, max_non_zeroes, max_non_zeroes_per_row",
        sparse_map_row="""csr_tensors, csr_lengths, dense_args, body_mlir, dummy_outputs, max_non_zeroes_per_row,
            pad_value, max_pad_per_row, wait_threshold, result_row_pointer_op_index""",
        splash_sdpa="""q, k, v, *, scale=None, is_causal=True, local_window_size=None, enable_gqa=False, block_q=512,
            block_kv=512, block_dkv=512, block_kv_compute=512, block_q_dkv=512, block_kv_dkv=512,
            block_kv_dkv_compute=512, block_q_dq=None, block_kv_dq=None, use_fused_bwd_kernel=True, use_vmap_bwd=True,
            q_layout='HEAD_DIM_MINOR', k_layout='HEAD_DIM_MINOR', v_layout='HEAD_DIM_MINOR'""",
        strip_jagged_padding="nt, valid_tokens=None",
    ),
    **under(
        "torch.ops.tpu",
        preprocess_sparse_dense_matmul_input="""input_indices, input_offsets, max_ids_per_partition,
            max_unique_ids_per_partition, suggested_coo_buffer_size, batch_size, combiner, local_device_count,
            global_device_count, num_sc_per_device, sc_simd_width, hbm_word_size_in_4b, allow_id_dropping,
            table_name""",
    ),
    **under(
        _OPTIMIZERS,
        AdamW="""lr=1e-3, weight_decay=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, use_bfloat16_moments=True,
            amsgrad=False, maximize=False, foreach=False, capturable=True, differentiable=False, fused=False,
            grad_scale=None, found_inf=None""",
        Muon="""lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True, ns_coefficients=(3.4445, -4.7750, 2.0315),
            eps=1e-7, ns_steps=5, adjust_lr_fn=None, use_bfloat16_moments=False, foreach=False, has_complex=False""",
        Optimizer="lr=1e-3, weight_decay=0.0",
        Sgd="""lr=1e-3, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False, foreach=False,
            fused=True, grad_scale=None, found_inf=None, has_sparse_grad=False""",
        SingleTraceTrainer="model, optimizer=None, compile_fn=None, compute_loss_fn=None",
    ),
    **{
        name: parameters
        for kind in ("AdamW", "Muon", "Optimizer", "Sgd")
        for name, parameters in under(
            f"{_OPTIMIZERS}.{kind}", init_param_group="self, params", step="self, param_group, grads"
        ).items()
    },
    # The base class, which is abstract, gives them this.
    **{f"{_OPTIMIZERS}.{kind}().defaults": None for kind in ("AdamW", "Muon", "Sgd")},
    **under(f"{_OPTIMIZERS}.AdamW.ParamGroup", "opt_state_m opt_state_v opt_steps params"),
    **under(f"{_OPTIMIZERS}.Muon.ParamGroup", "opt_state_m opt_steps params"),
    **under(f"{_OPTIMIZERS}.Sgd.ParamGroup", "opt_state_m opt_steps params"),
    **under(
        f"{_OPTIMIZERS}.SingleTraceTrainer(torch.nn.Linear(1, 1))",
        "param_group params",
        make_compiled_train_step="example_inputs, example_targets=None, compile_fn=None",
    ),
    **under(
        "torch.tpu.pallas",
        get_pallas_mesh="axis_names, mesh_shape=None, process_group=None",
        jax_op="""name, fn=None, /, *, donate_argnums=None, mesh=None, input_partition_specs=None,
            output_partition_specs=None""",
    ),
    **under(
        _VERIFIER,
        CounterexampleStep="timestamp, device_id, core_id, actor, operation, detail, source_location=None",
        VerificationError="report",
        VerificationFinding="category, severity, phase, message, op_name=None, source_location=None, counterexample=()",
        verify="target, args, kwargs=None, *, mode=..., options=None",
    ),
    **under(f"{_VERIFIER}.CounterexampleStep", "actor core_id detail device_id operation source_location timestamp"),
    **under(
        f"{_VERIFIER}.FindingCategory",
        """ALIASED_DONOR_INPUTS AUTOGRAD_PARITY_MISMATCH CONCURRENT_DMA_SEM_SHARING DATA_RACE DONATED_PARAMETER
        FAKE_KERNEL_MISMATCH HARDWARE_CONSTRAINT_VIOLATION INVALID_DEVICE_ID LOWERING_FAILURE LOW_PRECISION_ACCUMULATION
        OUT_OF_BOUNDS_ACCESS PARALLEL_GRID_CONFLICT PARTITION_SPEC_MISMATCH SEMAPHORE_DEADLOCK SEMAPHORE_NONZERO_EXIT
        UNTHROTTLED_REMOTE_OVERWRITE UNWRITTEN_OUTPUT USE_AFTER_DONATE VERIFICATION_INCOMPLETE
        ZERO_OUTPUT_SILENT_SKIP""",
    ),
    **under(f"{_VERIFIER}.Phase", "AUTOGRAD CONTRACTS FX_GRAPH LOWERING MODEL_CHECK"),
    **under(f"{_VERIFIER}.Severity", "ERROR INFO WARNING"),
    **under(f"{_VERIFIER}.VerificationError({_VERIFIER}.VerificationReport())", "report"),
    **under(
        f"{_VERIFIER}.VerificationFinding",
        "category counterexample format message op_name phase severity source_location",
    ),
    **under(f"{_VERIFIER}.VerificationMode", "FULL STATIC"),
    **under(
        f"{_VERIFIER}.VerificationOptions", "check_autograd max_unrolled_iterations solver_timeout_seconds tpu_version"
    ),
    **under(
        f"{_VERIFIER}.VerificationReport",
        "checked_phases findings findings_by_category findings_by_severity passed summary",
        raise_for_errors="self, *, fail_on_incomplete=False",
    ),
    **under(
        "torch.tpu.profiler",
        TpuProfilerConfig="""*, host_tracer_level=2, device_tracer_level=1, python_tracer_level=0, run_dir=None,
            worker_rank=None, experimental_options=None, check_experimental_options=True""",
        named_scope="name",
    ),
}

# PyTorch itself must define these. Each has the last release that is known to lack it, and the reason.
NOT_IN_THIS_TORCH = {
    **dict.fromkeys(
        under("torch.accelerator.random", "get_rng_state get_rng_state_all initial_seed"),
        ("2.13", "PyTorch has no such module, and TorchTPU adds none. torch.tpu has the same three functions"),
    ),
    **dict.fromkeys(
        under("torch.distributed", "_new_window _supports_window"),
        ("2.13", "c10d has no windows, nor does TorchTPU then. torch.tpu.distributed.new_window makes one"),
    ),
    "torch.float8_e5m3fnu": ("2.15", "A backend cannot add a dtype"),
}

MODULES = "compiler distributed ops optimizers pallas pallas.verifier profiler"

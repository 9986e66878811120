"""The function that Dynamo calls with each graph, which AOTAutograd turns into graphs of ATen ops."""

import contextvars
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler, SubclassCreationMeta
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from systolic import _C, _shims
from systolic._base import versions
from systolic._compile import collectives, graph_program, view_inverses
from systolic._compile.settings import Settings, uses_device
from systolic._compile.translate import labels_of, stack_traces_of, translate
from systolic._runtime import startup
from systolic._runtime.modes import overridden

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# How a graph that comes out of PyTorch's cache learns its settings.
_settings: contextvars.ContextVar[Settings] = contextvars.ContextVar("settings")


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The backend "tpu". A graph that never touches the device runs as it is."""
    settings = Settings.parse(options or {}, mode, name)
    if not uses_device(graph, inputs):
        return graph.forward
    startup.start()
    settings.symbols_vary = torch._dynamo.config.assume_static_by_default
    settings.is_spmd_safe = collectives.is_spmd_safe(graph)
    # In one program with the forward pass, XLA would keep the activations that the user wants computed again.
    settings.joins_steps &= not _checkpoints_activations(graph)
    settings.stack_traces = stack_traces_of(graph)
    if settings.debug:
        _show(graph, settings.debug.pre_autograd_fx_code, settings.debug.pre_autograd_fx_readable)

    backend = aot_autograd(
        fw_compiler=SerializableAOTDispatchCompiler(_Compiled, functools.partial(_compile, has_backward=True)),
        inference_compiler=SerializableAOTDispatchCompiler(_Compiled, _compile),
        bw_compiler=SerializableAOTDispatchCompiler(_Compiled, functools.partial(_compile, is_backward=True)),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    token = _settings.set(settings)
    try:
        with (
            view_inverses.on_all_devices(),
            functorch_config.patch(
                bundled_autograd_cache=True,
                enable_autograd_cache=functorch_config.enable_autograd_cache and settings.is_serializable,
                force_non_lazy_backward_lowering=True,
                donated_buffer=False,
                # Replay gives wrong views of inputs that overlap each other.
                view_replay_for_aliased_outputs=not _share_storage(inputs),
            ),
            torch.compiler.config.patch(cache_key_tag=f"{_cache_tag()}:{labels_of(graph)}"),  # type: ignore[attr-defined]
        ):
            wrapped = backend(graph, inputs)
    finally:
        _settings.reset(token)
    _skip_stream_lookup(graph)
    run = settings.whole_runner
    if run is None or settings.graph_count != 1 or not _has_plain_inputs(graph, inputs):
        return wrapped
    return lambda *arguments: run(arguments)


def _skip_stream_lookup(graph: torch.fx.GraphModule) -> None:
    """Before each call Dynamo looks up the current stream, in case the graph wants it, at the cost of a launch."""
    lookups = graph_bytecode_inputs.index_to_bytecode_constructor
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    uses_streams = any(
        node.target is graph_bytecode_inputs.get_external_object_by_index
        or str(node.target).startswith("streams.")
        or node.meta.get("custom", {}).get("stream") is not None
        for module in modules
        for node in module.graph.nodes
    )
    if len(lookups) == 1 and not uses_streams:
        lookups.clear()


def _checkpoints_activations(graph: GraphModule) -> bool:
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    return any(str(node.target) == "tag_activation_checkpoint" for module in modules for node in module.graph.nodes)


def _share_storage(inputs: Sequence[Any]) -> bool:
    storages = [
        each.untyped_storage()._cdata for each in inputs if type(each) in _PLAIN and each.layout == torch.strided
    ]
    return len(set(storages)) < len(storages)


def _has_plain_inputs(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd passes them on as they are."""
    is_distinct = len({id(each) for each in inputs}) == len(inputs)
    has_state = any(True for _ in itertools.chain(graph.parameters(), graph.buffers()))
    return is_distinct and not has_state and all(type(each) in _PLAIN for each in inputs)


def _traced_facts() -> Any:
    """What AOTAutograd has learnt of the graph, or None if the backend was called without Dynamo."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def _needs_wrapper(graph: GraphModule) -> bool:
    """False if AOTAutograd's wrapper would only pass the call on. It takes longer to do that than we take to launch."""
    facts = _traced_facts()
    return (
        facts is None
        or torch._C._is_any_autocast_enabled()
        or bool(facts.tokens or facts.grad_enabled_mutation is not None or facts.num_intermediate_bases)
        or any(each.mutates_data or each.mutates_metadata or each.mutates_storage_metadata for each in facts.input_info)
        or any(each.output_type.name != "non_alias" or each.dynamic_dims for each in facts.output_info)
        or any(each.requires_grad or each.raw_type.__name__ != "FunctionalTensor" for each in facts.output_info)
        or len(facts.output_info) != len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        or any(isinstance(each, SubclassCreationMeta) for each in facts.subclass_fw_graph_out_meta)
    )


def _cache_tag() -> str:
    """A graph of DTensors has its rank's sizes and offsets. On CUDA the device's index keeps the ranks' apart."""
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"{torch.distributed.get_rank()}/{torch.distributed.get_world_size()}" if is_ranked else ""
    return f"{torch.compiler.config.cache_key_tag}:{_identity()}:{rank}"


@functools.cache
def _identity() -> str:
    """Changes with the code that writes and reads graph programs, or that steers the tracer."""
    digest = hashlib.sha256(str([Path(each).stat().st_size for each in (_C.__file__, _shims.CORE)]).encode())
    here = Path(__file__).parent
    for path in (*sorted(here.glob("*.py")), *sorted(here.with_name("_patches").glob("*.py")), Path(versions.__file__)):
        digest.update(path.read_bytes())
    return f"systolic-{digest.hexdigest()}"


def _show(graph: GraphModule, code: list[str], readable: list[str]) -> None:
    code.append(graph.code)
    readable.append(graph.print_readable(print_output=False))


def _partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    # Checkpointing keeps random results, since a program cannot be given an earlier program's keys.
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for kept in (node, *(user for user in node.users if user.name.startswith("getitem"))):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, inputs, **keywords)


def _compile(
    graph: GraphModule, _inputs: Sequence[Any], is_backward: bool = False, has_backward: bool = False
) -> "_Compiled":
    settings = _settings.get()
    if facts := _traced_facts():
        facts.bw_donated_idxs = []  # Saved tensors are never overwritten, so nothing speaks against retain_graph.
    if debug := settings.debug:
        if is_backward:
            _show(graph, debug.post_autograd_fx_backward_code, debug.post_autograd_fx_backward_readable)
        else:
            _show(graph, debug.post_autograd_fx_forward_code, debug.post_autograd_fx_forward_readable)
    needs_wrapper = is_backward or _needs_wrapper(graph)
    compiled = _Compiled(translate(graph, settings.stack_traces), is_backward, has_backward, needs_wrapper)
    compiled.bind(settings)
    return compiled


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_with_options(run: Callable[[Sequence[Any]], list[Any]], options: dict[str, str], inputs: Sequence[Any]) -> Any:
    # The ops that are pending were not asked for under these options.
    _C.begin_compiled_graph(_C.GRAPH_ALONE)
    with overridden(options=options):
        return run(inputs)


@dataclasses.dataclass
class _Compiled(OutputCode):
    """A forward or backward graph, in the form that AOTAutograd calls and caches."""

    code: graph_program.GraphProgram | bytes
    is_backward: bool
    has_backward: bool
    needs_wrapper: bool

    def __post_init__(self) -> None:
        self._boxed_call = True

    def bind(self, settings: Settings) -> None:
        if isinstance(self.code, bytes):
            self.code = graph_program.loads(self.code)
        assert isinstance(self.code, graph_program.GraphProgram)
        debug = settings.debug
        texts = None
        if debug:
            texts = debug.stablehlo_backward_text if self.is_backward else debug.stablehlo_forward_text
        role = _C.GRAPH_BEGINS_STEP if self.has_backward else _C.GRAPH_JOINS_STEP
        program = dataclasses.replace(self.code, role=role) if settings.joins_steps else self.code
        self._run = collectives.runner_for(program, settings, texts)
        if settings.compiler_options:
            self._run = functools.partial(_run_with_options, self._run, settings.compiler_options)
        settings.graph_count += 1
        if not self.needs_wrapper:
            settings.whole_runner = self._run

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if isinstance(self.code, graph_program.GraphProgram):
            self.code = graph_program.dumps(self.code)
        vars(self).pop("_run", None)

    def post_compile(self, example_inputs: Sequence[Any], constants: Any, graph_kwargs: Any) -> None:
        self.bind(_settings.get(Settings()))

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """There are no Triton kernels."""

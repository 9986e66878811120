"""LoRA adapters, several to a batch. Their matrices are a step's inputs, so loading one compiles nothing.

vLLM's manager reads adapters, shards them and gives them slots, in stacks of matrices. Those stacks are on the host,
and a slot is copied to the device when a step first needs what it holds.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.models import supports_lora

from systolic.integrations._programs import Programs
from systolic.integrations._serving import unpad, upload
from systolic.integrations.vllm import batch, limits, versions
from systolic.integrations.vllm.batch import Span
from systolic.integrations.vllm.latent_attention import LatentAttention
from systolic.integrations.vllm.model import Extension

_NO_SLOT = -1


class Products:
    """What vLLM's layers call their Punica wrapper. Its members are set within a recording.

    Each row is multiplied by every slot, and keeps the part of its own. That is two dense products of a small rank.
    """

    slots: torch.Tensor
    stacks: dict[int, torch.Tensor]
    """Each is [slots, rank, features], and is found by the id of the host's."""
    _embeddings_indices: torch.Tensor

    def __init__(self, *_limits: object, **_options: object) -> None:
        pass

    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        a: Sequence[torch.Tensor],
        b: Sequence[torch.Tensor],
        scale: float,
        *_: object,
    ) -> None:
        parts = [self._expand(self._shrink(x, one), other) for one, other in zip(a, b, strict=True)]
        y.add_(torch.cat(parts, 1), alpha=scale)

    def add_lora_logits(self, y: torch.Tensor, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float) -> None:
        self.add_lora_linear(y[:, : b.shape[2]], x, [a], [b], scale)

    def add_lora_embedding(self, y: torch.Tensor, x: torch.Tensor, b: torch.Tensor, **_: object) -> None:
        y.add_(self._expand(x[:, None], b))

    def _shrink(self, x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        stack = self.stacks[id(a)]
        return (x.to(stack.dtype) @ stack.flatten(0, 1).T).view(len(x), *stack.shape[:2])

    def _expand(self, shrunk: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        stack = self.stacks[id(b)]
        is_own = self.slots[:, None] == torch.arange(len(stack), device=stack.device)
        return shrunk.where(is_own[:, :, None], 0).flatten(1) @ stack.flatten(0, 1)


class _Layers(LRUCacheLoRAModelManager):
    """Wraps no part of a mixture of experts, nor the matrix that latent attention reads without calling its layer."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        modules = list(model.named_modules(remove_duplicate=False))
        read = {module.kv_b_proj for _, module in modules if isinstance(module, LatentAttention)}
        self._bypassed = (
            *(f"{name}." for name, module in modules if module in read),
            *(f"{name.rpartition('.')[0]}." for name, module in modules if isinstance(module, MoERunner)),
        )
        super().__init__(model, **options)
        # vLLM knows a layer by only one of its names, and would blame an adapter that has another. We name the limit.
        linear = [name for name, module in modules if isinstance(module, LinearBase)]
        self.supported_lora_modules += {name.rpartition(".")[2] for name in linear if self.is_bypassed(name)}

    def is_bypassed(self, name: str) -> bool:
        return f"{name}.".startswith(self._bypassed)

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """The whole shape of each linear layer, under the name that an adapter has for it."""
        for name, module in self.modules.items():
            if isinstance(layer := module.base_layer, LinearBase):
                sizes = getattr(layer, "output_sizes", [layer.output_size])
                if isinstance(layer, QKVParallelLinear):
                    # Its own sizes count the copies of a head that several ranks share.
                    sizes = [sizes[0], *(size // layer.num_kv_head_replicas for size in sizes[1:])]
                yield name, (sum(sizes), layer.input_size)
                if len(parts := self.packed_modules.get(name, ())) == len(sizes):
                    yield from ((part, (size, layer.input_size)) for part, size in zip(parts, sizes, strict=True))

    def _get_punica_wrapper(self, module_name: str) -> Any:
        return None if self.is_bypassed(module_name) else super()._get_punica_wrapper(module_name)


class _Manager(LRUCacheWorkerLoRAManager):
    _manager_cls = _Layers

    def _load_adapter(self, lora_request: Any) -> Any:
        adapter, layers = super()._load_adapter(lora_request), self._adapter_manager
        known = {*layers.modules, *(name for names in layers.packed_modules.values() for name in names)}
        shapes = dict(layers.weight_shapes())
        for name, weights in adapter.loras.items():
            # vLLM would pad a smaller matrix with zeros.
            if (shape := (len(weights.lora_b), weights.lora_a.shape[1])) != shapes.get(name, shape):
                raise ValueError(
                    f"the LoRA weights of {name} are for a layer of shape {shape}, but the model's has {shapes[name]}; "
                    "use an adapter that was trained for this model"
                )
            if isinstance(layer := layers.modules.get(name), VocabParallelEmbeddingWithLoRA):
                weights.lora_b = weights.lora_b * versions.omitted_embedding_scale(layer.base_layer)
            # Through a product with zero, it would reach the rows of other adapters.
            if not (weights.lora_b * weights.scaling).isfinite().all():
                raise ValueError(
                    f"the LoRA weights of {name} are not finite in {weights.lora_b.dtype}; retrain or rescale them"
                )
            if name.rpartition(".")[2] in versions.disabled_lora_modules(layers):
                raise ValueError(f"the LoRA weights of {name} would be ignored; give --enable-lora-embedding-modules")
            # Layers that --lora-target-modules leaves out are meant to be ignored.
            if layers.is_bypassed(name) or not (name in known or self.lora_config.target_modules):
                raise limits.refusal(f"LoRA on {name}", "merge the adapter into the weights")
        return adapter


def _write_slot(slot: torch.Tensor, *matrices_and_stacks: torch.Tensor) -> tuple[()]:
    count = len(matrices_and_stacks) // 2
    for matrix, stack in zip(matrices_and_stacks[:count], matrices_and_stacks[count:], strict=True):
        stack.index_copy_(0, slot, matrix)
    return ()


def _index_embedding(layer: Any, inputs: tuple[torch.Tensor]) -> None:
    """Transformers' tokens are one row. Given flat indices, vLLM 0.32 would use the first token's slot for them all."""
    slots = layer.punica_wrapper.slots.clamp(min=0).view_as(inputs[0])
    layer.punica_wrapper._embeddings_indices = versions.embedding_indices(slots, layer.lora_a_stacked.shape[1])


class Adapters(Extension):
    changes_head = True

    def __init__(self, config: Any, model: Any) -> None:
        """Wraps the model's layers."""
        if not supports_lora(model):
            raise limits.refusal(f"LoRA for {type(model).__name__}", "merge the adapter into the weights")
        self.manager = _Manager(config, torch.device("tpu"), model.embedding_modules)
        with set_current_vllm_config(config):
            self.manager.create_lora_manager(model, config)
        self._layers = self.manager._adapter_manager
        self._host: dict[int, torch.Tensor] = {}
        for layer in self._layers.modules.values():
            self._move_to_host(layer)
            if isinstance(layer, VocabParallelEmbeddingWithLoRA):
                layer.register_forward_pre_hook(_index_embedding)
        self._stacks = [upload(each) for each in self._host.values()]
        self._write = Programs(_write_slot, self._stacks)
        self._uploaded: dict[int, object] = {}

    def _move_to_host(self, layer: Any) -> None:
        """Keeps a view of each stack that is arranged as the device's is."""
        is_embedding = isinstance(layer, VocabParallelEmbeddingWithLoRA)
        for name in ("lora_a_stacked", "lora_b_stacked"):
            old = getattr(layer, name)
            new = [torch.zeros_like(each, device="cpu") for each in (old if isinstance(old, tuple) else [old])]
            setattr(layer, name, tuple(new) if isinstance(old, tuple) else new[0])
            for each in new:
                if name == "lora_b_stacked":
                    self._host[id(each)] = each[:, 0].mT
                else:
                    self._host[id(each)] = each if is_embedding else each[:, 0]
        # vLLM 0.36 multiplies a slot by this number when it fills it.
        if isinstance(scale := getattr(layer.base_layer, "embed_scale", None), torch.Tensor):
            layer.base_layer.embed_scale = scale.cpu()
        if (order := getattr(layer, "sharded_to_full_mapping_gpu", None)) is not None:
            unpad(order)

    def warm_up(self) -> None:
        self._upload(0)

    def prepare(self, schedule: Any, spans: Sequence[Span]) -> None:
        wanted = {each.lora_int_id: each for span in spans if (each := span.request.adapter)}
        self.manager.set_active_adapters(wanted.values(), None)
        for number, request in wanted.items():
            slot, adapter = self._slot_of(request), self._layers.get_adapter(number)
            if self._uploaded.get(slot) is not adapter:
                self._upload(slot)
                self._uploaded[slot] = adapter

    def _slot_of(self, request: Any) -> int:
        return _NO_SLOT if request is None else int(self._layers.lora_index_to_id.index(request.lora_int_id))

    def _upload(self, slot: int) -> None:
        self._write(np.array([slot]), *(each[slot : slot + 1] for each in self._host.values()))

    def inputs(self, spans: Sequence[Span], rows: int) -> Sequence[torch.Tensor | np.ndarray]:
        slots = np.full(rows, _NO_SLOT, np.int32)
        for first_row, (request, positions) in batch.with_first_rows(spans):
            slots[first_row : first_row + len(positions)] = self._slot_of(request.adapter)
        return slots, *self._stacks

    def take(self, inputs: Iterator[torch.Tensor], arguments: dict[str, Any]) -> None:
        slots = next(inputs)
        stacks = {key: next(inputs) for key in self._host}
        for layer in self._layers.modules.values():
            layer.punica_wrapper.slots, layer.punica_wrapper.stacks = slots, stacks
            if isinstance(layer, VocabParallelEmbeddingWithLoRA):
                # This layer looks up its rows by itself.
                layer.lora_a_stacked_2d = stacks[id(layer.lora_a_stacked)].flatten(0, 1)

"""Makes a slice of the chips that Ray gave to the trainer, or to one replica of vLLM."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from systolic._runtime import hardware, slices, startup


def check_supply(manager: Any) -> None:
    """Raises ValueError unless the cluster has the chips that a ResourcePoolManager is about to wait for."""
    wanted, free = manager.get_n_gpus(), int(ray.available_resources().get("TPU", 0))
    if free < wanted:
        fix = "Lower trainer.n_gpus_per_node or actor_rollout_ref.rollout.n_gpus_per_node, which count separate chips"
        if not startup.platform().forms_slices:
            fix += ", or tell Ray how many to suppose, with +ray_kwargs.ray_init.resources.TPU=N"
        raise ValueError(
            f"{' and '.join(manager.resource_pool_spec)} needs {wanted} TPUs, but Ray has {free} left. {fix}"
        )


def slice_variables(devices: Sequence[int]) -> dict[str, str]:
    """For the processes of these devices, on this host. Another slice may be beside them, so its ports are its own."""
    count, first = len(devices), min(devices)
    variables = {"TPU_VISIBLE_DEVICES": ",".join(map(str, sorted(devices)))}
    if count == 1 or not startup.platform().forms_slices:
        return variables
    tpus = [tpu for tpu in hardware.find_tpus() if tpu.node]
    sizes = list(tpus[0].chip.host_topologies) if tpus and tpus[0].chip else [1]
    if count not in sizes:
        raise ValueError(
            f"This host's devices form slices of {sizes}, and not of {count}. Give one of those for "
            "trainer.n_gpus_per_node, and for actor_rollout_ref.rollout.tensor_model_parallel_size"
        )
    if first % count or sorted(devices) != list(range(first, first + count)):
        raise ValueError(
            f"Ray chose the devices {sorted(devices)}, which form no slice. Make trainer.n_gpus_per_node a multiple of "
            "actor_rollout_ref.rollout.tensor_model_parallel_size, and run one job on a host"
        )
    return variables | slices.missing_variables({}, tpus, None, count)


def form_slice(workers: Sequence[Any]) -> None:
    """Gives the actors of a group, none of which has used its device yet, those devices in the order of their ranks."""
    places = ray.get([worker.__ray_call__.remote(_place) for worker in workers])
    if len({node for node, _ in places}) > 1:
        raise ValueError("The ranks of a slice must be on one host, but Ray spread them. Ask for fewer of them")
    devices = [device for _, device in places]
    shared = ray.get(workers[0].__ray_call__.remote(lambda _: slice_variables(devices)))
    shared["LOCAL_WORLD_SIZE"] = str(len(workers))
    owned = [shared | {"TPU_VISIBLE_DEVICES": str(device)} for device in sorted(devices)]
    ray.get([worker.__ray_call__.remote(_set_variables, own) for worker, own in zip(workers, owned, strict=True)])


def _place(_: object) -> tuple[str, int]:
    context = ray.get_runtime_context()
    return context.get_node_id(), int(context.get_accelerator_ids()["TPU"][0])


def _set_variables(_: object, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)

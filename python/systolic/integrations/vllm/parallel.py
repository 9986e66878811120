"""A worker's place among the others: its device, its process groups, and its replica.

The replicas of data parallelism share nothing but the API server. Each is a slice of its own, with all the weights.
"""

import contextlib
import datetime
import logging
import os
from collections.abc import Iterator
from typing import Any

from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.network_utils import get_ip

from systolic import tpu
from systolic.integrations import _hosts
from systolic.integrations.vllm.platform import REMOTE_REPLICAS

# libtpu's usual port.
_FIRST_SLICE_PORT = 8476


def join(config: Any, rank: int, local_rank: int, init_method: str, logger: logging.Logger) -> None:
    """Starts the device and the process groups."""
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1:
        # vLLM has done this already, unless the model has experts, which it would divide among the replicas.
        parallel.reconfigure_for_independent_dp_rank()
    if rank == 0 and REMOTE_REPLICAS in config.additional_config:
        _watch_replicas(parallel, config.additional_config[REMOTE_REPLICAS], logger)
    if _is_users_process(parallel):
        tpu.init()
    else:
        os.environ.update(replica_variables(parallel))
        _hosts.start_device(rank, parallel.world_size, local_rank, parallel.nnodes)
    seconds = parallel.distributed_timeout_seconds
    timeout = None if seconds is None else datetime.timedelta(seconds=seconds)
    init_distributed_environment(parallel.world_size, rank, init_method, local_rank, "tpu_dist", timeout)
    if parallel.nnodes > 1 and not _is_users_process(parallel):
        _hosts.watch_ranks(get_ip(), logger)
        # vLLM tells by the length of this list which ranks share a host.
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids or list(range(parallel.local_world_size)))
    ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)


@contextlib.contextmanager
def ending_on_failure(parallel: Any, logger: logging.Logger) -> Iterator[None]:
    """vLLM hears only one worker's errors. Another would go on, and pair its next step with its peers' last."""
    try:
        yield
    except Exception:
        if parallel.world_size == 1 or _is_users_process(parallel):
            raise
        logger.exception("A step has failed. This worker ends, so that its requests fail.")
        os._exit(1)


def replica_variables(parallel: Any) -> dict[str, str]:
    """Those that keep a replica off the devices and the ports of the others on its host."""
    if not (devices := parallel.assigned_physical_gpu_ids):
        return {}
    variables = {"TPU_VISIBLE_DEVICES": ",".join(map(str, devices))}
    if parallel.nnodes == 1:
        variables["TORCH_TPU_SLICEBUILDER_ADDRESSES"] = ",".join(
            f"localhost:{_FIRST_SLICE_PORT + device}" for device in devices[: parallel.world_size]
        )
    return variables


def _is_users_process(parallel: Any) -> bool:
    """Then torchrun has set its variables, and ends the job when a rank fails."""
    return bool(parallel.distributed_executor_backend == "external_launcher")


def _watch_replicas(parallel: Any, remote_count: int, logger: logging.Logger) -> None:
    address = parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port + 1
    if parallel.data_parallel_index == 0:
        _hosts.watch_others(address, remote_count, logger)
    # On the first host the two numbers are equal.
    elif parallel.data_parallel_index != parallel.data_parallel_rank_local:
        _hosts.watch_first(address, f"replica {parallel.data_parallel_index}", logger)

"""VeRL's name for what moves weights from the trainer to the rollouts. Its own all need a GPU or an NPU."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base.decorator import Dispatch, register

from systolic import tpu
from systolic.integrations.verl import transfer


@CheckpointEngineRegistry.register("gloo")
class GlooCheckpointEngine(CheckpointEngine):
    """The trainer's first rank sends. vLLM's workers receive by themselves, at the `meeting` that they are told of."""

    meeting: transfer.Meeting
    rank: int | None

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master
        self._store: Any = None

    def prepare(self) -> dict[str, Any]:
        if not self._is_master:
            return {}
        self._store = transfer.open_store(ray.util.get_node_ip_address().strip("[]"))
        return {"host": self._store.host, "port": self._store.port}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        meeting = transfer.Meeting(**metadata[0], size=1 + rollout_world_size)
        return (
            {"meeting": [meeting] * actor_wg_world_size, "rank": [0] + [None] * (actor_wg_world_size - 1)},
            {"meeting": [meeting] * rollout_world_size, "rank": list(range(1, meeting.size))},
        )

    def init_process_group(self, meeting: transfer.Meeting, rank: int | None) -> None:
        self.meeting, self.rank = meeting, rank

    def finalize(self) -> None:
        self._store = None

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        if self._store is not None:
            transfer.send(self._store, self.meeting.size, weights)
            return
        # Every rank takes part in each weight's gather. Waiting keeps it from holding all of them at once.
        for _ in weights:
            tpu.synchronize()

    def receive_weights(self, global_steps: int | None = None) -> tuple[transfer.Meeting, int | None]:
        return self.meeting, self.rank


class ChipHolder(CheckpointEngineWorker):
    """The Ray actor that reserves a chip for one of vLLM's workers. VeRL's own would use the device too."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps: int | None = None) -> None:
        if self.server_adapter._ensure_server_handle():
            meeting, rank = self.checkpoint_engine.receive_weights(global_steps)
            await self.server_adapter.server_handle.receive_weights.remote(meeting, rank, global_steps)

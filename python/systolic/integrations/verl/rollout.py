"""VeRL's vLLM server, on chips of its own. Only vLLM's workers use them."""

import os
from typing import Any

import ray
from verl.single_controller.ray import RayClassWithInitArgs
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from systolic.integrations.verl import placement
from systolic.integrations.verl.checkpoint_engine import ChipHolder


class Server(vLLMHttpServer):
    def _post_init(self, cuda_visible_devices: str) -> None:
        os.environ.update(placement.slice_variables([int(index) for index in cuda_visible_devices.split(",")]))

    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        engine_kwargs.update(worker_cls=f"{__package__}.worker.RolloutWorker", enable_sleep_mode=False)
        if self.replica_world_size == 1:
            engine_kwargs.setdefault("distributed_executor_backend", "uni")

    def _get_worker_extension_cls(self) -> None:
        """VeRL's is for the model runner of a GPU."""

    async def run_server(self, args: Any) -> None:
        await super().run_server(args)
        # VeRL 0.9 passes an option that vLLM has since removed. It asks to abort, which is the default.
        pause = self.engine.pause_generation
        self.engine.pause_generation = lambda wait_for_inflight_requests=False, **options: pause(**options)

    async def release_kv_cache(self) -> None:
        """An update needs no room on the device."""

    async def resume_kv_cache(self) -> None:
        """It was never released."""

    async def receive_weights(self, meeting: tuple[str, int, int], first_rank: int, global_steps: int | None) -> None:
        await self.collective_rpc("receive_weights", args=(*meeting, first_rank))
        await self.clear_kv_cache()
        if global_steps is not None:
            await self.set_global_steps(global_steps)

    async def device_stats(self) -> list[dict[str, float]]:
        """`torch.tpu.stats()` of each of vLLM's workers."""
        return list(await self.engine.collective_rpc("device_stats"))


class Replica(vLLMReplica):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.server_class = ray.remote(Server)

    def get_ray_class_with_init_args(self) -> RayClassWithInitArgs:
        actor = super().get_ray_class_with_init_args()
        actor.cls = ray.remote(ChipHolder)
        return actor

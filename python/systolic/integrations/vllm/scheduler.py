"""vLLM's scheduler, for a model that takes images."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class _Scheduler(Scheduler):
    def schedule(self, *arguments: Any, **options: Any) -> Any:
        output = super().schedule(*arguments, **options)
        for new in output.scheduled_new_reqs:
            new.mm_features = self.requests[new.req_id].mm_features
        return output


class _AsyncScheduler(_Scheduler, AsyncScheduler):
    pass


def keeping_pixels(vllm_config: Any, **options: Any) -> Scheduler:
    """vLLM sends no pixels for an image in the prefix cache, yet may ask for it to be encoded after a preemption."""
    kind = _AsyncScheduler if vllm_config.scheduler_config.async_scheduling else _Scheduler
    return kind(vllm_config=vllm_config, **options)

"""The connector's part in a worker."""

import copy
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from systolic.integrations.vllm.kv_transfer.connector import Orders
from systolic.integrations.vllm.kv_transfer.pages import Pages
from systolic.integrations.vllm.kv_transfer.receiver import Receiver
from systolic.integrations.vllm.kv_transfer.sender import Sender
from systolic.integrations.vllm.kv_transfer.settings import Settings


class Transfers:
    def __init__(self, config: Any, caches: Any, rank: int) -> None:
        transfer, parallel, settings = config.kv_transfer_config, config.parallel_config, Settings.of(config)
        self.pages = Pages(config, caches)
        self._receiver = Receiver(self.pages, settings, config.scheduler_config.max_num_seqs)
        self._sender = None
        if transfer.is_kv_producer:
            port = transfer.kv_port and transfer.kv_port + parallel.data_parallel_index * parallel.world_size + rank
            self._sender = Sender(self.pages, (settings.host, port), settings.kv_lease_duration)
        self._report = KVConnectorOutput()

    def address(self) -> dict[tuple[int, int], tuple[str, int]] | None:
        """Where this worker listens, by its stage and its rank within that."""
        place = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        return {place: self._sender.address} if self._sender else None

    def step(self, orders: Orders) -> None:
        freed = self._sender.step(orders.holds) if self._sender else None
        ended, failed = self._receiver.step(orders.loads)
        self._report = KVConnectorOutput(finished_sending=freed, finished_recving=ended, failed_recving=failed)

    def with_report(self, output: Any) -> Any:
        """Adds what `step` did to that step's output."""
        if isinstance(output, AsyncModelRunnerOutput):
            return _LaterOutput(output, self._report)
        return _with_report(output, self._report)

    def close(self) -> None:
        self._receiver.close()
        if self._sender:
            self._sender.close()


class _LaterOutput(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, report: KVConnectorOutput) -> None:
        self._output, self._report = output, report

    def get_output(self) -> ModelRunnerOutput:
        return _with_report(self._output.get_output(), self._report)

    def get_kv_connector_output(self) -> KVConnectorOutput:
        return self._report


def _with_report(output: ModelRunnerOutput, report: KVConnectorOutput) -> ModelRunnerOutput:
    # All empty steps share one output.
    output = copy.copy(output)
    output.kv_connector_output = report
    return output

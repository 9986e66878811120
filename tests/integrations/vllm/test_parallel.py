"""Several processes on one host, the devices that they take on a TPU, and what is refused.

The chat model's nine heads cannot be halved, so this one is made up.
"""

import os
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm import EngineArgs

from benchmarks.vllm_server import serve
from systolic import tpu
from systolic._runtime import hardware, libtpu, startup
from systolic.integrations import _hosts
from systolic.integrations.vllm import parallel
from tests.fake_machine import FakeMachine, devices
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny


def test_two_processes_give_the_same_outputs(tmp_path):
    model, prompts = save_tiny(tmp_path), random_prompts(1, 5, 16, 17, 33, 70, 100, 150)
    flags = "--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8", "--max-num-batched-tokens=32"
    with serve(tmp_path, "--tensor-parallel-size=2", *flags) as server, ThreadPoolExecutor(8) as clients:
        warm = server.device_stats()
        answers = list(clients.map(lambda prompt: server.complete(prompt, 20).token_ids, prompts))
        # Had the ranks drawn different tokens, these scores would be those of no one sequence.
        drawn = server.complete(prompts[1], 20, temperature=1, logprobs=0, return_tokens_as_token_ids=True)
        last = server.device_stats()

    assert answers == [greedy(model, prompt, 20) for prompt in prompts]
    expected = logprobs(model, prompts[1] + drawn.token_ids[:-1])[-20:][range(20), drawn.token_ids]
    assert drawn.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert [rank["programs"] for rank in last] == [rank["programs"] for rank in warm]
    assert len(last) == 2


@pytest.fixture
def libtpu_variables(tmp_path, monkeypatch):
    """What libtpu would be told by a worker that starts with that environment, on a host with four chips."""
    FakeMachine(tmp_path, "v5p", 4)
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(startup, "platform", lambda: types.SimpleNamespace(forms_slices=True))
    monkeypatch.setattr(tpu, "init", lambda: None)

    def start(environment, *place):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            _hosts.start_device(*place)
        return libtpu.environment(environment, devices("v5p", 4))

    return start


def test_the_workers_of_two_hosts_form_one_slice(libtpu_variables):
    given = {"TPU_WORKER_HOSTNAMES": "192.0.2.1,192.0.2.2", "TPU_TOPOLOGY": "2x2x2"}
    told = libtpu_variables(given | {"TPU_WORKER_ID": "1"}, 6, 8, 2, 2)
    assert (told["CLOUD_TPU_TASK_ID"], told["TPU_VISIBLE_DEVICES"], told["TPU_PROCESS_BOUNDS"]) == ("6", "2", "2,2,2")
    assert told["TPU_PROCESS_ADDRESSES"].split(",")[6] == f"192.0.2.2:{told['TPU_PROCESS_PORT']}"
    with pytest.raises(ValueError, match="--node-rank is 1, but this is host 0"):
        libtpu_variables(given | {"TPU_WORKER_ID": "0"}, 6, 8, 2, 2)
    with pytest.raises(ValueError, match="needs TPU_WORKER_HOSTNAMES"):
        libtpu_variables({}, 6, 8, 2, 2)


def test_a_lone_worker_keeps_the_chip_of_its_process(libtpu_variables):
    assert libtpu_variables({"LOCAL_RANK": "3"}, 0, 1, 0, 1)["TPU_VISIBLE_DEVICES"] == "3"


def test_replicas_on_one_host_share_no_chip_and_no_port(libtpu_variables):
    told = []
    for chips in ([0, 1], [2, 3]):
        replica = types.SimpleNamespace(assigned_physical_gpu_ids=chips, nnodes=1, world_size=2)
        told += [libtpu_variables(parallel.replica_variables(replica), rank, 2, rank, 1) for rank in range(2)]
    assert [each["TPU_VISIBLE_DEVICES"] for each in told] == ["0", "1", "2", "3"]
    assert len({each["TPU_PROCESS_PORT"] for each in told}) == 4


@pytest.mark.parametrize("is_asynchronous", [None, True])
def test_a_pipeline_is_scheduled_synchronously(tmp_path, is_asynchronous):
    save_tiny(tmp_path)
    options = {"pipeline_parallel_size": 2, "async_scheduling": is_asynchronous, "skip_tokenizer_init": True}
    config = EngineArgs(str(tmp_path), **options).create_engine_config()
    assert (config.scheduler_config.async_scheduling, config.max_concurrent_batches) == (False, 2)


def connector(name="SystolicConnector", **settings):
    return {"kv_transfer_config": {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipeline_parallel_size": 2, "distributed_executor_backend": "external_launcher"}, "launcher for a pipeline"),
        ({"data_parallel_size": 2, "data_parallel_size_local": 0}, "no replica on its host"),
        ({"data_parallel_size": 2, "tensor_parallel_size": 2, "nnodes": 4}, "each span hosts"),
        (connector("NixlConnector"), 'NixlConnector; give "kv_connector": "SystolicConnector"'),
        (connector(host="0.0.0.0"), "IP address by which decoders reach this host"),
        (connector(prefill_networks="10.0.0.0/8"), "must be a list"),
        (connector(kv_lease_duration=0), "positive"),
        (connector(port=1), "takes only"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, monkeypatch, options, cause):
    # An external launcher changes it.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    save_tiny(tmp_path)
    with pytest.raises(ValueError, match=cause):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()

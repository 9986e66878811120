"""Jobs of TorchTitan 0.4, whose options are in a recipe."""

import dataclasses

import pytest
import torch
import torchtitan
from torch_remat import _placeholder
from torchtitan.config import configs
from torchtitan.config.transform import AsyncTensorParallelTransform, apply_transforms

from systolic._patches.torchtitan import adapt_configs
from tests.integrations.torchtitan import corpus, recipe_reference, recipes
from tests.integrations.torchtitan.job import BFLOAT16_TOLERANCE, FLOAT32_TOLERANCE, BaseJob


@dataclasses.dataclass(kw_only=True)
class Job(BaseJob):
    on_the_cpu: object
    data_ranks: int

    def train(self):
        return self.launch(f"--output-dir={self.folder}")

    def train_on_the_cpu(self):
        return recipe_reference.train(self.on_the_cpu(), self.data_ranks, self.checkpoint(0))

    def assert_logged(self, *texts):
        assert [text for text in texts if text not in self.log] == []


@pytest.fixture(scope="module", autouse=True)
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    corpus.write(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(recipes.CORPUS, str(folder))
        yield


@pytest.fixture
def job(tmp_path):
    def make(ranks, recipe, on_the_cpu=None, data_ranks=2, **options):
        arguments = [f"--module={recipes.__name__}", f"--config={recipe.__name__}"]
        return Job(tmp_path, ranks, arguments, on_the_cpu=on_the_cpu or recipe, data_ranks=data_ranks, **options)

    return make


def test_llama_with_its_defaults_resumes(job):
    llama = job(2, recipes.llama)
    llama.assert_follows_the_cpu(BFLOAT16_TOLERANCE)
    llama.assert_logged("Applied FSDP", "Applied DefaultActivationRemat")
    llama.assert_resumes()


def test_llama_on_a_mesh_of_two_axes(job):
    llama = job(4, recipes.tensor_parallel)
    llama.assert_follows_the_cpu(FLOAT32_TOLERANCE)
    llama.assert_logged("dp_shard=2, cp=1, tp=2")


def test_experts_exchange_tokens(job):
    experts = job(2, recipes.experts)
    # TorchTitan's varlen attention is in bfloat16, whatever it is told.
    experts.assert_follows_the_cpu(BFLOAT16_TOLERANCE)
    experts.assert_logged("dp_shard=2, cp=1, tp=1, ep=2", "Applied FullActivationRemat")


def test_each_rank_draws_its_own_shard_of_the_first_weights(job):
    llama = job(2, recipes.one_step)
    llama.train()
    shards = llama.saved_weights(1)["tok_embeddings.weight"].view(2, -1)
    torch.testing.assert_close(torch.cov(shards), torch.eye(2), rtol=0, atol=0.02)


def test_simple_fsdp_on_two_hosts(job):
    llama = job(2, recipes.simple_fsdp, recipes.llama, is_on_two_hosts=True)
    llama.assert_follows_the_cpu(BFLOAT16_TOLERANCE)
    llama.assert_logged("(simple_fsdp)", ". tpu_pass")


def test_context_parallelism_on_two_hosts(job):
    llama = job(2, recipes.context_parallel, recipes.whole_context, data_ranks=1, is_on_two_hosts=True)
    llama.assert_follows_the_cpu(FLOAT32_TOLERANCE)
    llama.assert_logged("dp_shard=1, cp=2, tp=1")


def test_asynchronous_tensor_parallelism_is_refused():
    from torchtitan.experiments.graph_trainer import passes

    with pytest.raises(ValueError, match="Leave out AsyncTensorParallelTransform"):
        apply_transforms(recipes.tensor_parallel(), [AsyncTensorParallelTransform(enable_sequence_parallel=True)])
    graph = torch.fx.symbolic_trace(torch.nn.ReLU())
    with pytest.raises(ValueError, match=r"Leave out compile\.enable_async_tensor_parallel"):
        passes.apply_graph_passes(graph, (), [passes.async_tensor_parallel_pass])


def test_a_placeholder_takes_no_memory_and_cannot_be_read():
    metadata = _placeholder._TensorMetadata((1024, 1024), (1024, 1), torch.float32, torch.device("tpu", 0), 4 << 20)
    torch.tpu.init()
    before = torch.tpu.memory_reserved()
    placeholder = _placeholder._make_placeholder_tensor(metadata, "It was skipped")
    assert torch.tpu.memory_reserved() == before
    with pytest.raises(RuntimeError, match="It was skipped"):
        placeholder.T + 1


def test_another_release_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torchtitan, "__version__", "0.5.0")
    with pytest.warns(UserWarning, match=r"0\.4 with torch 2\.15, but this is 0\.5\.0"):
        adapt_configs(configs)

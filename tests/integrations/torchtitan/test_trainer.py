"""Jobs of TorchTitan 0.3, whose options are arguments of its command."""

import pytest
import torch

from tests.integrations.torchtitan import corpus, reference
from tests.integrations.torchtitan.job import BFLOAT16_TOLERANCE, EXPERTS_TOLERANCE, FLOAT32_TOLERANCE, BaseJob

LLAMA = ["--module=llama3", "--config=llama3_debugmodel"]
SHORT_LLAMA = ["--module=tests.integrations.torchtitan.jobs", "--config=llama"]
SIMPLE_FSDP = ["--module=tests.integrations.torchtitan.jobs", "--config=simple_fsdp"]
EXPERTS = ["--module=tests.integrations.torchtitan.jobs", "--config=experts"]
FLOAT32 = "--training.mixed_precision_param=float32"
COMPILED = "--compile.enable"
TENSOR_PARALLEL = "--parallelism.tensor_parallel_degree=2"
CONTEXT_PARALLEL = "--parallelism.context_parallel_degree=2"
EXPERT_PARALLEL = ["--parallelism.expert_parallel_degree=2", "--training.disable_cuda_graphs"]
FULL_RECOMPUTATION = "activation-checkpoint:full"


class Job(BaseJob):
    def train(self):
        own = [f"--dump_folder={self.folder}", "--checkpoint.enable", "--checkpoint.interval=2"]
        steps = self.launch(*own, "--comm.init_timeout_seconds=600", "--comm.train_timeout_seconds=600")
        if SIMPLE_FSDP[-1] in self.arguments:
            assert all(each in self.log for each in ("(simple_fsdp) (dp mode=fully_shard)", "(SAC)", ". tpu_pass"))
        else:
            assert "Applied FSDP" in self.log
            assert ("Compiling each TransformerBlock" in self.log) == (COMPILED in self.arguments)
            assert f"Applied {'Full' if FULL_RECOMPUTATION in self.arguments else 'Selective'}AC" in self.log
        return steps

    def train_on_the_cpu(self):
        data_ranks = self.ranks // 2 ** len({TENSOR_PARALLEL, CONTEXT_PARALLEL} & set(self.arguments))
        return reference.train(self.arguments, data_ranks, self.checkpoint(0))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus.write(tmp_path_factory.mktemp("data"))


@pytest.fixture
def job(tmp_path, data):
    small = ["--training.steps=4", "--training.seq_len=64", "--training.local_batch_size=2"]
    return lambda ranks, *arguments, **options: Job(tmp_path, ranks, [*data, *small, *arguments], **options)


def test_llama_compiled_on_a_mesh_of_two_axes(job):
    llama = job(4, *LLAMA, FLOAT32, TENSOR_PARALLEL, COMPILED)
    llama.assert_follows_the_cpu(FLOAT32_TOLERANCE)
    assert "dp_shard=2, cp=1, tp=2" in llama.log


def test_experts_exchange_tokens_and_resume(job):
    experts = job(2, *EXPERTS, FLOAT32, *EXPERT_PARALLEL, FULL_RECOMPUTATION)
    experts.assert_follows_the_cpu(EXPERTS_TOLERANCE)
    assert "dp_shard=2, cp=1, tp=1, ep=2" in experts.log
    experts.assert_resumes()


def test_llama_in_its_default_precision_resumes(job):
    llama = job(2, *LLAMA)
    llama.assert_follows_the_cpu(BFLOAT16_TOLERANCE)
    llama.assert_resumes()


def test_each_rank_draws_its_own_shard_of_the_first_weights(job):
    llama = job(2, *SHORT_LLAMA, "--training.steps=1")
    llama.train()
    shards = llama.saved_weights(1)["tok_embeddings.weight"].view(2, -1)
    torch.testing.assert_close(torch.cov(shards), torch.eye(2), rtol=0, atol=0.02)


def test_experts_compiled_with_tensor_parallelism(job):
    experts = job(2, *EXPERTS, FLOAT32, *EXPERT_PARALLEL, TENSOR_PARALLEL, COMPILED)
    experts.assert_follows_the_cpu(EXPERTS_TOLERANCE)
    assert "tp=2, ep=2" in experts.log


def test_simple_fsdp_with_tensor_parallelism_on_two_hosts(job):
    llama = job(4, *SIMPLE_FSDP, FLOAT32, TENSOR_PARALLEL, is_on_two_hosts=True)
    llama.assert_follows_the_cpu(FLOAT32_TOLERANCE)
    assert "dp_shard=2, cp=1, tp=2" in llama.log


def test_context_parallelism_on_two_hosts(job):
    # Each rank's half of a sequence must fill a block of FlexAttention's mask.
    llama = job(4, *SHORT_LLAMA, FLOAT32, CONTEXT_PARALLEL, "--training.seq_len=256", is_on_two_hosts=True)
    llama.assert_follows_the_cpu(FLOAT32_TOLERANCE)
    assert "dp_shard=2, cp=2, tp=1" in llama.log
    assert "Applied Context Parallel" in llama.log

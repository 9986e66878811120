"""Asynchronous scheduling, which is the default. The other tests run with it too."""

from unittest import mock

import pytest
from vllm import SamplingParams

from systolic.integrations.vllm import launcher
from systolic.integrations.vllm.pending import Download
from systolic.integrations.vllm.sampler import Sampler
from tests.integrations.vllm.engines import checked_for_h100, complete, tokens_of, warm_engine
from tests.integrations.vllm.models import greedy, random_prompts, save_tiny
from tests.support import counted


@pytest.mark.parametrize("is_asynchronous", [True, False])
def test_a_step_is_launched_before_the_last_is_read(tmp_path, is_asynchronous):
    model, (prompt,) = save_tiny(tmp_path), random_prompts(5)
    calls, step, wait = [], launcher.Launcher.step, Download.wait
    with (
        warm_engine(tmp_path, async_scheduling=is_asynchronous) as llm,
        mock.patch.object(launcher.Launcher, "step", lambda *each: calls.append("launch") or step(*each)),
        mock.patch.object(Download, "wait", lambda download: calls.append(download) or wait(download)),
        counted() as growth,
    ):
        assert tokens_of(complete(llm, [prompt], 4)) == [greedy(model, prompt, 4)]
    reads = dict.fromkeys(call for call in calls if call != "launch")
    launches_before = [calls[: calls.index(read)].count("launch") for read in reads]
    assert launches_before == ([2, 3, 4, 4] if is_asynchronous else [1, 2, 3, 4])
    assert (growth["launches"], growth["host_reads"]) == (11 if is_asynchronous else 8, 4)


def test_tokens_in_flight_survive_stops_aborts_and_resets(tmp_path):
    """There are more requests than a launch has rows, so a step's tokens come from several tensors."""
    model, prompts = save_tiny(tmp_path), random_prompts(*range(2, 14))
    expected = [greedy(model, prompt, 12, repetition_penalty=1.5) for prompt in prompts]
    finished = {}
    with checked_for_h100(), warm_engine(tmp_path, [8], max_num_seqs=12) as llm:
        core = llm.llm_engine
        for number, prompt in enumerate(prompts):
            stops = [expected[0][4]] if number == 0 else []
            params = SamplingParams(
                temperature=0, max_tokens=12, repetition_penalty=1.5, ignore_eos=True, stop_token_ids=stops
            )
            core.add_request(str(number), {"prompt_token_ids": prompt}, params)
        steps = 0
        while core.has_unfinished_requests():
            finished |= {int(each.request_id): list(each.outputs[0].token_ids) for each in core.step() if each.finished}
            steps += 1
            if steps == 4:
                core.abort_request(["1"])
            if steps in (7, 12):
                # This preempts every request, and discards the tokens that are in flight.
                assert core.reset_prefix_cache(reset_running_requests=True)
    assert finished == {0: expected[0][:5]} | dict(list(enumerate(expected))[2:])


def test_the_error_of_a_step_is_not_hidden_by_the_next(tmp_path):
    """That one is scheduled before the error is read, and needs the token that was never chosen."""
    save_tiny(tmp_path)
    with (
        warm_engine(tmp_path) as llm,
        mock.patch.object(Sampler, "choose", side_effect=MemoryError("no room for the logits")),
        pytest.raises(MemoryError, match="no room for the logits"),
    ):
        complete(llm, random_prompts(5), 4)

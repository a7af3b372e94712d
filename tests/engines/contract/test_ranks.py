"""Two tensor-parallel ranks, and a model from the hub."""

import os
import signal

import pytest

from tests.engines import asking
from tests.engines.models import GPT, download

PROMPT = "The old lighthouse keeper"


@pytest.fixture(scope="module")
def servers(serve):
    download(GPT)
    started = {
        "failing": serve("failing", GPT, ranks=2, mode="layers"),
        "stopping": serve("stopping", GPT, ranks=2, env={"TENSORTAP_SPOOL_BYTES": "0"}),
    }
    return {name: server.ready() for name, server in started.items()}


def test_greedy_text_is_that_of_transformers(servers):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(GPT))
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(download(GPT))
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
    for server in servers.values():
        assert PROMPT + server.complete(PROMPT, max_tokens=8)["choices"][0]["text"] == expected


def test_each_rank_names_itself_and_the_models_commit(servers, collector):
    ranks = asking.ranks(collector, "failing")
    assert sorted(worker["rank"] for worker in ranks) == ["0", "1"]
    assert {worker["model"]["version"] for worker in ranks} == {download(GPT).name}


def test_an_exception_in_a_step_is_one_issue_and_no_kill(servers, collector):
    servers["failing"].plant("raise_in", "transformer.h.2.attn")
    answer = servers["failing"].post("/v1/completions", prompt=PROMPT, request_id="doomed")
    assert answer.status_code == 500
    servers["failing"].ended()
    assert asking.settled_titles(collector, "failing") == ["RuntimeError: a planted failure"]
    assert len(asking.issues(collector, "failing", request_id="doomed")) == 1


def test_a_signal_for_all_processes_raises_nothing_with_no_spool(servers, collector):
    with servers["stopping"].streaming():
        os.killpg(servers["stopping"].process.pid, signal.SIGTERM)  # as systemd does
        servers["stopping"].ended()
    assert asking.settled_titles(collector, "stopping") == []

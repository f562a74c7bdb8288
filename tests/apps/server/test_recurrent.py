"""Qwen3.5's recurrent state in the prefix cache, in forks and under eviction, on synthetic weights.

test_families.py checks a cold run against transformers. Whatever the engine does with the state must equal one."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import tickets
from support.serving import COMPLETIONS, Server, user
from support.tensors import Tensor, read_tensors, write_tensors

CONFIG = {"model_type": "qwen3_5_text", "vocab_size": 2048, "hidden_size": 64, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 3, "full_attention_interval": 2, "max_position_embeddings": 4096}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
CONFIG |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
CONFIG |= {"linear_value_head_dim": 16}
FLAGS = ["--device", "cpu", "--precision", "exact"]
COLD = [*FLAGS, "--prompt-cache-bytes", 0]
SLACK = 32


@pytest.fixture
def qwen(gesso, models_dir, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    folder = tmp_path / "qwen"
    gesso.run("synth", tmp_path / "config.json", "--output", folder)
    slow = Tensor("F32", [2], np.float32([-7, -3]).tobytes())  # so that the state holds the whole prompt
    tensors = {name: slow if name.endswith("A_log") else t for name, t in read_tensors(folder).items()}
    write_tensors(folder / "model.safetensors", tensors)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(models_dir / "tiny-gemma4" / name, folder)
    return folder


def ids(count, seed):
    return random.Random(seed).choices(range(400, 2000), k=count)


def complete(server, prompt, **fields):
    settings = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
    answer = server.post(COMPLETIONS, {"prompt": prompt} | settings | fields)
    assert answer.status == 200, answer.text
    return answer.json


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def logprobs(reply):
    return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]


def test_a_prompt_resumes_only_where_a_state_was_kept(qwen):
    base = ids(400, 1)
    with Server(qwen, *COLD) as server:
        reply = complete(server, base)["choices"][0]["token_ids"]
        prompts = [base, base, base[:390] + ids(9, 2), base + reply + ids(5, 3)]
        prompts += [base[:200] + ids(40, 4), base[:200] + ids(40, 5)]
        cold = [complete(server, prompt) for prompt in prompts]
    with Server(qwen, *FLAGS, "--prefill-step-size", 150) as server:
        warm = [complete(server, prompt) for prompt in prompts]
        server.check_no_page_leaked()
    assert list(map(cached, warm)) == [0, 400 - SLACK, 400 - SLACK, 400 + len(reply) - 1, 0, 200]
    assert list(map(logprobs, warm)) == list(map(logprobs, cold))


def test_later_turns_and_other_questions_resume(qwen):
    system, question = [{"role": "system", "content": "The baker found the boat. " * 30}], user("A sailor? " * 30)
    with Server(qwen, *FLAGS) as server:
        first = server.chat(system + question, max_tokens=4)
        second = server.chat([*system, *question, {"role": "assistant", "content": "No."}, *user("Hi")], max_tokens=4)
        other = server.chat(system + user("Hello"), max_tokens=4)
    assert cached(second) == first["usage"]["prompt_tokens"] - SLACK
    assert cached(other) >= other["usage"]["prompt_tokens"] - 12


def test_choices_fork_one_state(qwen):
    with Server(qwen, *FLAGS) as server:
        first, *others = logprobs(complete(server, ids(300, 6), n=3))
        assert server.wait_for(requests_running=0)["pass_rows_total"] == 300 + 2 * SLACK + 3 * 7
    assert others == [first, first]


def test_an_evicted_request_makes_its_state_again(qwen):
    flags, prompts = [*FLAGS, "--context", 256, "--prefill-step-size", 64], [ids(20, seed) for seed in range(4)]
    with Server(qwen, *flags, "--memory-budget", "1G") as server:
        fixed = (1 << 30) - server.get("/stats").json["prompt_cache"]["max_bytes"]
        want = logprobs(complete(server, prompts, max_tokens=200))
    page, state = 64 * 2 * 64 * 4, 2 * (2 * 16 * 16 + 3 * 64) * 4
    with Server(qwen, *flags, "--memory-budget", fixed + 4 * page + 4 * state) as server:
        assert logprobs(complete(server, prompts, max_tokens=200)) == want
        assert server.wait_for(requests_running=0)["pass_rows_total"] > 4 * (20 + 199)
        server.check_no_page_leaked()


def test_a_decisions_reads_leave_the_state_alone(qwen):
    """With short passes, each read follows the ones before it. With long ones, they share a pass."""
    body = {"model": "jev-latest", "state": tickets.ticket(0)[0], "questions": tickets.questions("triage")}

    def decide(flags):
        with Server(qwen, *flags) as server:
            answers = [server.post("/v1/systemone", body).json["answers"] for _ in range(2)]
            server.check_no_page_leaked()
        return answers

    with ThreadPoolExecutor(2) as pool:
        together, apart = pool.map(decide, [FLAGS, [*COLD, "--prefill-step-size", 16]])
    assert together == apart and together[0] == together[1]


def test_only_attention_layers_quantize_their_cache(qwen):
    with Server(qwen, *FLAGS) as plain, Server(qwen, *FLAGS, "--kv-bits", 8) as quantized:
        want, got = (logprobs(complete(server, ids(200, 7), max_tokens=1)) for server in (plain, quantized))
    assert got != want and np.allclose(got, want, atol=0.05)

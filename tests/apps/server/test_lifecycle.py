"""Clients that leave or stall, shutting down, and what the server says of itself."""

import signal

import pytest

from support.serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, RESPONSES, Server, receive, recorded_cases, user

CASES = recorded_cases("tiny-gemma4")


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_the_place(model, cases, stream):
    with Server(model, "--max-requests", 1) as server:
        with server.send(COMPLETIONS, ENDLESS | {"stream": stream}):
            server.wait_for(requests_running=1)
            with server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 2}):
                server.wait_for(requests_waiting=2)
            server.wait_for(requests_waiting=0, requests_running=1)
        # The count rises after the cancel, so only a pass that was already under way can follow it.
        passes = server.wait_for(abandoned_replies_total=3)["passes_total"]
        assert server.wait_for(requests_running=0)["passes_total"] <= passes + 1
        assert server.chat(**cases["fact"].chat)["choices"][0]["message"]["content"] == cases["fact"].content
        server.check_no_page_leaked()


def test_a_slow_reader_holds_up_nobody():
    """The stream repeats 3 MB of metadata three times, which no socket's buffers can hold."""
    body = {"input": CASES["long"]["messages"], "stream": True, "temperature": 0, "metadata": {"note": "x" * 3_000_000}}
    with Server("tiny-gemma4", "--max-requests", 1) as server:
        stalled = server.send(RESPONSES, body)
        server.wait_for(prefix_cache_misses_total=1)
        assert server.chat(**CASES["fact"].chat)["choices"][0]["message"]["content"] == CASES["fact"].content
        assert server.metrics()["reply_seconds_count"] == 1  # the stalled thread has not seen its reply's end
        assert "".join(event.get("delta", "") for event in receive(stalled).events) == CASES["long"].content


def wait_until_draining(server):
    server.process.send_signal(signal.SIGTERM)
    while server.get("/ready").status == 200:
        pass


def test_sigterm_drains():
    server = Server("tiny-gemma4", "--max-requests", 1, "--drain-timeout", 600)
    with server.send(COMPLETIONS, ENDLESS):
        server.wait_for(requests_running=1)
        whole, streamed = (server.send(CHAT, CASES["list"].chat | {"stream": stream}) for stream in (False, True))
        server.wait_for(requests_waiting=2)
        wait_until_draining(server)
        assert (server.get("/ready").json, server.get("/health").status) == ({"status": "draining"}, 200)
        assert "shutting down" in server.post(CHAT, CASES["fact"].chat).refusal(503)
    assert receive(whole).json["choices"][0]["message"]["content"] == CASES["list"].content
    assert (
        "".join(e["choices"][0]["delta"].get("content", "") for e in receive(streamed).events) == CASES["list"].content
    )
    assert server.wait() == 0


def test_what_outlasts_the_drain_gets_its_protocols_error():
    server = Server("tiny-gemma4", "--drain-timeout", 0, "--max-requests", 1)
    whole = server.send(COMPLETIONS, ENDLESS)
    server.wait_for(requests_running=1)
    body = {"messages": user("Hello"), "input": "Hello", "stream": True}
    streams = [server.send(path, body) for path in (CHAT, MESSAGES, RESPONSES)]
    server.wait_for(requests_waiting=3)
    server.process.terminate()
    assert "shut down" in receive(whole).refusal(503)
    chat, message, response = (receive(stream).events[-1] for stream in streams)
    assert (chat["error"]["type"], message["error"]["type"]) == ("server_error", "overloaded_error")
    assert (response["type"], response["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert server.wait() == 0


def test_a_second_signal_ends_the_drain():
    server = Server("tiny-gemma4", "--drain-timeout", 600)
    with server.send(COMPLETIONS, ENDLESS):
        server.wait_for(requests_running=1)
        wait_until_draining(server)
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == -signal.SIGINT


def test_stats_and_metrics():
    case = recorded_cases("tiny-diffusion")["fact/entropy-bound"]
    flags = ["--context", 4096, "--memory-budget", "1G", "--prompt-cache-bytes", "8M", "--max-requests", 3]
    with Server("tiny-diffusion", "--device", "cpu", *flags) as server:
        server.chat(**case.chat), server.chat(**case.chat)
        metrics, stats = server.wait_for(requests_running=0), server.get("/stats").json
    # One page: 64 keys and values in bfloat16, for five layers of 2 heads of 64 and one of 1 head of 128.
    cache = {"entries": 1, "bytes": 64 * 2 * 2 * 6 * 128, "max_bytes": 8 << 20, "hits": 1, "misses": 1}
    assert stats["prompt_cache"] == cache
    assert stats["response_store"] == {"entries": 0, "bytes": 0, "max_bytes": 64 << 20, "ttl_ms": 3600_000}
    assert stats["kv_quant"] == {"mode": "bf16", "layers": {"bf16": 6}, "attention": {"global": 1, "sliding_window": 5}}
    assert (stats["admission"]["max_safe_context"], stats["admission"]["memory_budget_bytes"]) == (4096, 1 << 30)
    assert stats["batch"] == {"configured": 3, "batched": True, "active_rows": 0, "waiting": 0}

    prompt, steps = len(case["prompt_ids"]), case["blocks"][0]["steps"]
    assert (metrics["prompt_tokens_total"], metrics["cached_tokens_total"]) == (2 * prompt, prompt - 1)
    assert metrics["generated_tokens_total"] == 2 * len(case["generated"])
    assert (metrics["block_steps_sum"], metrics[f'block_steps_bucket{{le="{steps}"}}']) == (2 * steps, 2)
    assert metrics["first_token_seconds_count"] == metrics['first_token_seconds_bucket{le="+Inf"}'] == 2
    # A denoising step never runs the prompt again.
    assert metrics["pass_rows_total"] == prompt + 1 + 2 * steps * 256

"""Whatever takes memory from the KV cache leaves room for the largest request that the server admits."""

import pytest

from support.adapters import mlp_adapter
from support.pictures import data_url, plain
from support.serving import CHAT, COMPLETIONS, MODELS, Server, StartError, least_budget, user

GEMMA, CPU = MODELS / "tiny-gemma4", ["--device", "cpu", "--threads", 1]


def least_bytes(model, *flags):
    return int(float(least_budget(model, *flags).removesuffix("MB")) * 1e6)


def held_bytes(adapter):
    """Its floats as they were read, and as the kernels take them."""
    return 2 * (adapter / "adapters.safetensors").stat().st_size


def mount(server, adapter):
    return server.post("/v1/adapters", {"id": adapter.name, "path": str(adapter)})


def fills_its_context(server):
    context = server.get("/stats").json["admission"]["max_safe_context"]
    answer = server.post(COMPLETIONS, {"prompt": [500] * (context - 2), "max_tokens": 2, "ignore_eos": True})
    return answer.status == 200 and answer.json["usage"]["total_tokens"] == context


def test_a_mount_leaves_room_for_the_whole_context(tmp_path):
    small, large = (mlp_adapter(GEMMA, tmp_path / str(rank), 0, rank) for rank in [8, 64])
    flags = [*CPU, "--context", 4096]
    with Server(GEMMA, *flags, "--memory-budget", least_bytes(GEMMA, *flags) + held_bytes(large) // 2) as server:
        assert "beside a context of 4096 tokens" in mount(server, large).refusal(400)
        assert mount(server, small).status == 200 and fills_its_context(server)


def test_a_default_context_that_shrinks_leaves_room_to_mount(tmp_path):
    adapter = mlp_adapter(GEMMA, tmp_path / "a", 0, rank=8)
    with Server(GEMMA, *CPU, "--memory-budget", least_bytes(GEMMA, *CPU) + 1_500_000) as server:
        assert 2048 < server.get("/stats").json["admission"]["max_safe_context"] < 8192
        assert mount(server, adapter).status == 200 and fills_its_context(server)


@pytest.mark.parametrize("beside", ["adapter", "draft", "both"])
def test_a_default_context_shrinks_for_what_loads_with_the_model(tmp_path, beside):
    adapter = ["--adapter", mlp_adapter(GEMMA, tmp_path / "a", 0, rank=128)]
    draft = ["--draft-model", GEMMA]
    flags = CPU + {"adapter": adapter, "draft": draft, "both": adapter + draft}[beside]
    with pytest.raises(StartError, match=r"adapters|the draft model"):
        Server(GEMMA, *flags, "--memory-budget", least_bytes(GEMMA, *CPU))
    with Server(GEMMA, *flags, "--memory-budget", least_bytes(GEMMA, *flags) + 500_000) as server:
        assert fills_its_context(server)


def test_mounts_leave_room_for_the_vision_tower(tmp_path):
    model, flags = MODELS / "tiny-diffusion", [*CPU, "--context", 512]
    image = {"type": "image_url", "image_url": {"url": data_url(plain((200, 0, 0)), "PNG")}}
    with Server(model, *flags, "--memory-budget", least_bytes(model, *flags) + 24_000_000) as server:
        mounted = [mount(server, mlp_adapter(model, tmp_path / str(seed), seed, rank=128)).status for seed in range(20)]
        assert mounted[0] == 200 and mounted[-1] == 400
        assert server.post(CHAT, {"messages": user([image]), "max_tokens": 1, "max_denoising_steps": 1}).status == 200

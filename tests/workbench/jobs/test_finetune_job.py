"""The finetune routes: inspecting data, the job, and merging."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.adapters import LAYERS, random_adapter, tensor_of, write_adapter
from support.gradients import adapter_values
from support.logits import gesso_logits
from support.serving import MODELS, Workbench
from support.tensors import write_tensors
from support.training import ANSWER, LESSON, PREFERENCE, QUESTION, metrics_of, write_data

GEMMA = MODELS / "tiny-gemma4"


@pytest.fixture
def server(gesso):
    with Workbench(gesso, "tiny-gemma4") as server:
        yield server


@pytest.fixture
def lesson(tmp_path):
    return {"model_dir": str(GEMMA), "data_dir": str(write_data(tmp_path / "data", [LESSON], [LESSON]))}


def test_inspecting(server, tmp_path):
    def inspect(*rows, status=200):
        return server.api("finetune/inspect-dataset", {"path": str(write_data(tmp_path, *rows))}, status)

    assert inspect([PREFERENCE] * 2).items() > {"n_train": 2, "n_valid": 0, "format": "preference"}.items()
    assert inspect([LESSON], [{"text": "A"}]).items() > {"n_train": 1, "n_valid": 1, "format": "mixed"}.items()
    named = server.api("finetune/inspect-dataset", {"path": str(tmp_path / "train.jsonl"), "text_column": "prompt"})
    assert named["description"].endswith('1 row of JSONL, as text; took "prompt"; left "completion"')
    assert "train.jsonl:2: " in inspect([LESSON, {}], status=400)
    assert "no folder" in server.api("finetune/inspect-dataset", {"path": str(tmp_path / "none")}, 400)


def test_the_job_makes_an_adapter_that_the_server_offers(gesso, server, lesson):
    reply = server.api("finetune/submit", lesson | {"iters": 100, "learning_rate": 1e-3, "scale": 8, "num_layers": -1})
    events, folder = server.follow(reply["job_id"]), Path(reply["adapter_path"])
    assert events[-1]["type"] == "done" and folder.parent == Path(gesso.env["GESSO_HOME"]) / "adapters"
    meta, *metrics = metrics_of(folder)
    assert meta["adapter_path"] == str(folder) and len(metrics) == 12
    assert [event for event in events if event["type"] == "metric"] == metrics

    (offered,) = server.get("/v1/adapters/available").json["adapters"]
    assert server.post("/v1/adapters", {"id": "taught", "path": offered["path"]}).status == 200
    assert server.chat(QUESTION, adapter="taught", temperature=0)["choices"][0]["message"]["content"] == ANSWER
    assert "exists already" in server.api("finetune/submit", lesson | {"adapter_path": str(folder)}, 409)


def test_options_are_checked_at_submit(server, lesson):
    for change, words in [
        ({"data_dir": None}, "data_dir is required"),
        ({"model_dir": 7}, "model_dir must be a path"),
        ({"learning-rate": 1}, '"learning-rate" is no option'),
        ({"iters": "9"}, "iters must be a whole number"),
        ({"target_modules": "q_proj"}, "must be a list of names"),
        ({"target_modules": ["query"]}, 'is called "query"'),
        ({"method": "dpo"}, "dpo needs rows with"),
        ({"adapter_path": "~/mine"}, "only a shell expands"),
        ({"warm_start_adapter": ""}, "must be a folder's name"),
    ]:
        assert words in server.api("finetune/submit", lesson | change, 400)
    assert server.api("jobs")["jobs"] == []


def test_a_merge_equals_the_stack(build_dir, server, tmp_path):
    """One has experts and an embedding in mlx-lm's layout; the other is PEFT's, and shares one module with it."""
    first, second, random = tmp_path / "first", tmp_path / "second", np.random.default_rng(0)
    random_adapter(GEMMA, first, seed=1)
    second.mkdir()
    halves = {"A": (3, 128), "B": (128, 3)}
    names = [f"base_model.model.{LAYERS}{layer}.self_attn.k_proj" for layer in (1, 2)]
    tensors = {
        f"{name}.lora_{half}.weight": tensor_of(random.normal(0, 0.1, halves[half]))
        for name in names
        for half in halves
    }
    write_tensors(second / "adapter_model.safetensors", tensors)
    (second / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 9}))

    def merge(a, b, status=200, **fields):
        return server.api("finetune/merge", {"adapter_a": str(a), "adapter_b": str(b)} | fields, status)

    def logits(*adapters):
        return gesso_logits(build_dir, GEMMA, [2, 300, 400, 500], precision="exact", adapters=list(map(str, adapters)))

    merged = merge(first, second)
    assert merged["stats"] == {"layersMerged": 1, "layersOnlyInOne": 8}
    assert (
        abs(logits(merged["merged_path"]) - logits(first, second)).max()
        < 1e-3
        < abs(logits(first) - logits(first, second)).max()
    )
    halved = merge(first, first, scales=[3, -1])["merged_path"]  # its own scale is 2
    assert abs(logits(halved) - logits(first)).max() < 1e-3

    name = LAYERS + "1.self_attn.k_proj.lora_"
    assert adapter_values(Path(merged["merged_path"]))[name + "a"].shape == (128, 5 + 3)
    other = {name + "a": tensor_of(np.ones((64, 2))), name + "b": tensor_of(np.ones((2, 128)))}
    assert "are they for one model?" in merge(first, write_adapter(tmp_path / "other", other), 400)
    assert "is no half of a pair" in merge(
        first, write_adapter(tmp_path / "half", {name + "a": other[name + "a"]}), 400
    )
    assert "list of two numbers" in merge(first, second, 400, scales=[1])

"""Chat, embeddings and reranking at one address, and examples/retrieve.py, which uses all three."""

import math
import os
import subprocess
import sys

import ollama
import pytest

from support import encoders, puppet
from support.serving import CHAT, PROGRAM, ROOT, Server, user

PASSAGES = [
    "The harbour was dredged in 1902.",
    "Ferries leave for the mainland twice a day.",
    "The lighthouse on the north cape was built by Ingrid Solheim.",
    "The lighthouse is open to visitors in summer.",
    "Puffins nest on the western cliffs.",
    "The island's school has eleven pupils.",
    "The church was built by monks.",
    "Most of the islanders fish for cod.",
    "A storm destroyed the old pier.",
    "The café serves waffles.",
]
QUESTION = "Who built the lighthouse?"


def retrieve(server, tmp_path):
    """Gives the answer, its sources, and the models that were asked."""
    (tmp_path / "passages.txt").write_text("\n".join(PASSAGES), encoding="utf-8")
    command = [sys.executable, ROOT / "examples" / "retrieve.py", tmp_path / "passages.txt", QUESTION]
    env = os.environ | {"GESSO_URL": server.url, "no_proxy": "*"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    answer, *sources = result.stdout.rstrip().split("\n> ")
    return answer, sources, [line.split()[-1] for line in result.stderr.splitlines()]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The encoders' weights are synthetic. The model that chats comes last, so being first wins it nothing."""
    folder = tmp_path_factory.mktemp("three")
    ranker = encoders.synthesize(PROGRAM, folder / "ranker", cross_encoder=True)
    embedder = encoders.synthesize(PROGRAM, folder / "embedder")
    encoders.write_modules(embedder, modules=["Transformer", "Pooling"], sentence_bert_config={"max_seq_length": 100})
    talker = puppet.write_puppet(folder / "talker", {})
    with Server([ranker, embedder, talker], "--threads", 1, "--context", 4096) as server:
        yield server


def test_the_example_reaches_the_model_for_each_job(three, tmp_path):
    answer, sources, asked = retrieve(three, tmp_path)
    assert (answer, asked) == (puppet.UNSCRIPTED, ["embedder", "embedder", "ranker", "talker"])
    assert len(set(sources) & set(PASSAGES)) == 2


def test_a_model_that_is_named_for_another_job_refuses(three):
    abilities = {model["id"]: model["abilities"] for model in three.get("/v1/models").json["data"]}
    assert abilities == {"ranker": ["rerank"], "embedder": ["embed"], "talker": ["generate", "decide"]}
    three.post(CHAT, {"model": "embedder", "messages": user("Hello")}).refusal(400)
    three.post("/v1/embeddings", {"model": "talker", "input": "Hello"}).refusal(400)


def test_ollamas_embeddings_are_scaled_and_cut(three):
    with ollama.Client(three.url) as client:
        assert client.show("embedder").capabilities == ["embedding"]
        assert client.show("embedder").modelinfo["bert.context_length"] == 100
        reply = client.embed("nomic-embed-text", "cat " * 1000)
        assert (reply.model, reply.prompt_eval_count) == ("embedder", 100)
        assert math.hypot(*reply.embeddings[0]) == pytest.approx(1)
        with pytest.raises(ollama.ResponseError, match="100"):
            client.embed("embedder", "cat " * 1000, truncate=False)


@pytest.mark.slow
def test_the_example_on_published_weights(hub_model, tmp_path):
    repos = [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ]
    with Server([hub_model(repo) for repo in repos]) as server:
        answer, sources, _ = retrieve(server, tmp_path)
    assert sources[0] == PASSAGES[2] and "Solheim" in answer

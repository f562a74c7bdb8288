"""Encoders behind /v1/rerank, /v1/embeddings and the command. tests/runtime/model/test_encoders.py has the values."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.encoders import synthesize, write_modules
from support.serving import Server, user

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
DOCUMENTS = ["The cat sat.", "Paris is the capital of France.", "", "A dog\0\nin Paris", "The cat sat."]
ASKED = {"query": "Where is Paris?", "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def folders(build_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {name: synthesize(build_dir / "gesso", root / name, name == "reranker") for name in ("embedder", "reranker")}


@pytest.fixture(scope="module")
def reranker(folders):
    with Server(folders["reranker"]) as server:
        yield server


def test_results_come_best_first(reranker, folders, gesso):
    reply = reranker.post(RERANK, ASKED).json
    results = reply["results"]
    assert results == sorted(results, key=lambda result: (-result["relevance_score"], result["index"]))
    assert sorted(result["index"] for result in results) == [0, 1, 2, 3, 4] and reply["model"] == "reranker"
    assert reranker.post(RERANK, {"query": "a", "documents": ["cat", "a dog"]}).json["usage"]["total_tokens"] == 5 + 6

    objects = {"documents": [{"text": text} for text in DOCUMENTS], "top_n": 2, "return_documents": True}
    quoted = [result | {"document": {"text": DOCUMENTS[result["index"]]}} for result in results[:2]]
    assert reranker.post(RERANK, ASKED | objects).json["results"] == quoted

    rows = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS)
    assert gesso.run("rerank", folders["reranker"], ASKED["query"], "--json", stdin=rows).json["results"] == results
    lines = gesso.run("rerank", folders["reranker"], ASKED["query"], stdin=rows).out.splitlines()
    assert [int(line.split("\t")[1]) for line in lines] == [result["index"] for result in results]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "from 1 to"),
        ({"documents": ["a"] * 2049}, "from 1 to"),
        ({"documents": ["a", 3]}, "strings"),
        ({"top_n": 0}, "top_n"),
        ({"documents": ["a", "cat " * 300]}, "document 2 of 2"),
    ],
)
def test_refusals(reranker, fields, words):
    assert words in reranker.post(RERANK, ASKED | fields).refusal(400)


def test_each_model_refuses_the_others_work(folders, gesso, models_dir):
    assert "cross-encoder/ms-marco" in gesso.fails("rerank", folders["embedder"], "a", "--document", "b")
    assert "cross-encoder/ms-marco" in gesso.fails("rerank", models_dir / "tiny-gemma4", "a", "--document", "b")
    assert "reranks" in gesso.fails("embed", folders["reranker"], "--text", "a")
    for flags in [], ["--raw"]:
        assert "writes no text" in gesso.fails("generate", folders["embedder"], "Hello", *flags)


def test_an_encoder_is_not_converted_adapted_or_benchmarked(folders, gesso, tmp_path):
    model = folders["embedder"]
    assert "cannot be converted" in gesso.fails("convert", model, "--bits", 8, "--output", tmp_path / "out")
    assert "takes no adapters" in gesso.fails("embed", model, "--text", "a", "--adapter", tmp_path)
    assert "writes no text" in gesso.fails("bench", model)
    assert "Predicted" not in gesso.run("fit", model).out


def test_texts_of_every_length_share_passes_and_keep_their_vectors(folders):
    texts = ["cat " * (i * 37 % 257) for i in range(60)]  # up to the whole context
    with Server(folders["embedder"], "--device", "cpu") as server, ThreadPoolExecutor(8) as pool:

        def embed(some):
            return [item["embedding"] for item in server.post(EMBED, {"input": some}).json["data"]]

        together = embed(texts)
        assert server.wait_for(requests_running=0)["passes_total"] < len(texts) / 2
        assert [vector for [vector] in pool.map(embed, texts)] == together
        assert "truncate" in server.post(EMBED, {"input": "cat " * 257}).refusal(400)
        assert server.post(EMBED, {"input": "cat " * 999, "truncate": True}).json["usage"]["total_tokens"] == 258
        assert server.post("/v1/chat/completions", {"messages": user("Hello")}).status == 400


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules": ["Transformer", "Pooling", "Dense"]}, "Dense"),
        ({"pooling": {"pooling_mode": "weightedmean"}}, "weightedmean"),
        ({"pooling": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}}, "several"),
        ({"sentence_bert_config": {"max_seq_length": "long"}}, "max_seq_length"),
    ],
)
def test_what_would_give_other_vectors_is_refused(folders, gesso, tmp_path, files, words):
    folder = write_modules(shutil.copytree(folders["embedder"], tmp_path / "model"), **files)
    assert words in gesso.fails("embed", folder, "--text", "a")


def test_the_checkpoint_says_where_texts_and_vectors_are_cut(folders, gesso, tmp_path):
    def run(verb, folder, *words):
        return gesso.run(verb, folder, *words, "--truncate", "--json").json

    copies = {name: shutil.copytree(folder, tmp_path / name) for name, folder in folders.items()}
    write_modules(copies["embedder"], config_sentence_transformers={"truncate_dim": 16})
    for folder in copies.values():
        (folder / "tokenizer_config.json").write_text('{"truncation_side": "left", "model_max_length": 7}')
    cut = run("embed", copies["embedder"], "--text", "a dog the cat sat in paris")
    assert (
        cut["data"] == run("embed", folders["embedder"], "--text", "the cat sat in paris", "--dimensions", 16)["data"]
    )
    cut = run("rerank", copies["reranker"], "the capital of france", "--document", "a dog in paris")
    assert cut["results"] == run("rerank", folders["reranker"], "of france", "--document", "in paris")["results"]


def test_damaged_module_lists_are_named(folders, gesso, tmp_path):
    folder = shutil.copytree(folders["embedder"], tmp_path / "model")
    shutil.rmtree(folder / "1_Pooling")
    assert "lacks 1_Pooling/config.json" in gesso.fails("embed", folder, "--text", "a")
    for text, words in [
        ("{}", "a list"),
        ("[", "modules.json:1"),
        ('[{"type": "a.Pooling", "path": ".."}]', "outside"),
    ]:
        (folder / "modules.json").write_text(text)
        assert words in gesso.fails("embed", folder, "--text", "a")

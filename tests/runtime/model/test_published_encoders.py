"""Published encoders against tokenizers, sentence-transformers and transformers."""

import json

import pytest

sentence_transformers = pytest.importorskip("sentence_transformers", reason="needs tests/requirements-slow.txt")

import torch  # noqa: E402
import transformers  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

from support.command import ROOT  # noqa: E402
from support.eval_data import write_jsonl  # noqa: E402
from support.mixed_text import PHRASES, mixed_text  # noqa: E402

pytestmark = pytest.mark.slow

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BASE_MODELS = ["FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
LICENSE = (ROOT / "LICENSE").read_text()
TEXTS = ["a", " Paris is the capital of France. ", *PHRASES[:7], LICENSE]
LEAST_COSINES = {"exact": 0.9999, "fast": 0.999}


def run_on(gesso, texts, tmp_path, *arguments):
    rows = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    return gesso.run(*arguments, "--input", rows, "--truncate", "--json", timeout=600).json


def check_vectors(gesso, folder, texts, want, tmp_path, *flags):
    for precision, least in LEAST_COSINES.items():
        reply = run_on(gesso, texts, tmp_path, "embed", folder, "--precision", precision, *flags)
        got = torch.tensor([item["embedding"] for item in reply["data"]], dtype=torch.float64)
        cosine = torch.cosine_similarity(got, want.double()).min().item()
        print(f"{precision}: the least cosine is 1 - {1 - cosine:.1e}")
        assert cosine >= least
        assert torch.allclose(got.norm(dim=1), want.double().norm(dim=1), rtol=1e-2)


@pytest.mark.parametrize("repo", [*EMBEDDERS, RERANKER, *BASE_MODELS])
def test_token_ids(gesso, hub_model, repo):
    folder, text = hub_model(repo), mixed_text(1 << 20)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_truncation()
    same = json.loads(gesso.run("tokenize", folder, "--json", stdin=text).out)["ids"] == reference.encode(text).ids
    assert same  # not the lists themselves: pytest would take minutes to compare them


@pytest.mark.parametrize("repo", EMBEDDERS)
def test_vectors(gesso, hub_model, tmp_path, repo):
    folder, texts = hub_model(repo), [*TEXTS, LICENSE * 3]
    want = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    check_vectors(gesso, folder, texts, torch.tensor(want), tmp_path)


@pytest.mark.parametrize("repo", BASE_MODELS)
def test_vectors_of_a_base_model(gesso, hub_model, tmp_path, repo):
    folder = hub_model(repo)
    model, tokenizer = transformers.AutoModel.from_pretrained(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")
    with torch.no_grad():
        means = [model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0].mean(0) for text in TEXTS]
    want = torch.nn.functional.normalize(torch.stack(means))
    check_vectors(gesso, folder, TEXTS, want, tmp_path, "--pooling", "mean")


def test_scores(gesso, hub_model, tmp_path):
    folder, texts, query = hub_model(RERANKER), [*TEXTS, LICENSE * 3], "What is the capital of France?"
    reference = sentence_transformers.CrossEncoder(str(folder), device="cpu")
    want = reference.predict([(query, text) for text in texts], batch_size=1)
    for precision, most in {"exact": 1e-3, "fast": 0.1}.items():
        results = run_on(gesso, texts, tmp_path, "rerank", folder, query, "--precision", precision)["results"]
        error = max(abs(result["relevance_score"] - want[result["index"]]) for result in results)
        print(f"{precision}: scores are within {error:.1e}")
        assert error <= most and len(results) == len(texts) and results[0]["index"] == 1

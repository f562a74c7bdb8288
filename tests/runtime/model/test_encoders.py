"""Every encoder family's vectors and scores against transformers, on small random checkpoints."""

import copy
import json

import pytest
from tokenizers import processors

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")
transformers = pytest.importorskip("transformers")

from support.encoders import SIZES, wordpiece, write_modules  # noqa: E402

pytestmark = pytest.mark.reference

TOKEN_IDS = dict(pad_token_id=1, bos_token_id=0, eos_token_id=2)
MODERN = dict(local_attention=16, cls_token_id=0, sep_token_id=2)
FAMILIES = {
    "bert": ("bert", {}),
    "roberta": ("roberta", dict(type_vocab_size=1)),
    "xlm-roberta": ("xlm-roberta", dict(type_vocab_size=1, hidden_act="gelu_new", num_attention_heads=8)),
    "mpnet": ("mpnet", {}),
    "nomic_bert": ("nomic_bert", {}),
    "modernbert": ("modernbert", MODERN),
    "modernbert-biased": (
        "modernbert",
        MODERN | dict(norm_bias=True, mlp_bias=True, attention_bias=True, classifier_pooling="mean"),
    ),
}
RAW_SCORES = {"activation_fn": "torch.nn.modules.linear.Identity"}
LONG = "The capital of France is Paris, 1789. " * 17
TEXTS = ["a", "The cat sat.", " ", "A [PAD] in the dog's text", LONG]


def save(folder, family, maker=transformers.AutoModel, **more):
    model_type, settings = FAMILIES[family]
    torch.manual_seed(0)
    model = maker.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | TOKEN_IDS | settings | more))
    for name, tensor in model.named_parameters():  # large enough that every term shows
        tensor.data = torch.randn_like(tensor) * (0.5 if "bias" in name else 0.15) + ("orm" in name or "_ln" in name)
    model.eval().save_pretrained(folder)
    has_segments = model_type in ("bert", "nomic_bert")
    tokenizer = wordpiece(processors.BertProcessing if has_segments else processors.RobertaProcessing)
    tokenizer.save(str(folder / "tokenizer.json"))

    @torch.no_grad()
    def run(*texts, truncate=None, bfloat16=False):
        if truncate:
            tokenizer.enable_truncation(truncate)
        tokens = tokenizer.encode(*texts)
        segments = {"token_type_ids": torch.tensor([tokens.type_ids])} if has_segments else {}
        network = copy.deepcopy(model).bfloat16() if bfloat16 else model
        return network(torch.tensor([tokens.ids]), **segments, output_hidden_states=True)

    return run


def embed(gesso, folder, *flags, texts=TEXTS, precision="exact"):
    texts = [word for text in texts for word in ("--text", text)]
    out = gesso.run("embed", folder, "--precision", precision, *flags, *texts).out
    return torch.tensor([json.loads(line) for line in out.splitlines()])


def rerank(gesso, folder, query, documents, *flags, precision="exact"):
    documents = [word for text in documents for word in ("--document", text)]
    results = gesso.run("rerank", folder, query, "--precision", precision, "--json", *flags, *documents).json["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors(gesso, tmp_path, family):
    run = save(tmp_path, family)
    write_modules(tmp_path, modules=["Transformer", "Pooling"])
    want = torch.stack([run(text).last_hidden_state[0].mean(0) for text in TEXTS])
    assert (embed(gesso, tmp_path) - want).abs().max() < 1e-4
    fast = embed(gesso, tmp_path, "--device", "cpu", precision="fast")
    assert (fast - want).abs().max() < 1e-2
    assert torch.equal(embed(gesso, tmp_path, "--device", "cpu", texts=TEXTS[1:2], precision="fast")[0], fast[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_scores(gesso, tmp_path, family):
    run = save(tmp_path, family, transformers.AutoModelForSequenceClassification, num_labels=1)
    want = [run("Is the cat in Paris?", text).logits.sigmoid().item() for text in TEXTS]
    assert rerank(gesso, tmp_path, "Is the cat in Paris?", TEXTS) == pytest.approx(want, abs=1e-5)
    assert "cross-encoder" in gesso.fails("embed", tmp_path, "--text", "a")


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_on_a_gpu_are_as_close_as_bfloat16(gesso, tmp_path, gpu_kernels, family):
    run = save(tmp_path, family)
    write_modules(tmp_path, modules=["Transformer", "Pooling"])
    want, rounded = (
        torch.stack([run(text, bfloat16=bfloat16).last_hidden_state[0].float().mean(0) for text in TEXTS])
        for bfloat16 in (False, True)
    )
    got = embed(gesso, tmp_path, "--device", "cuda", "--kernels", gpu_kernels, precision="fast")
    assert (got - want).norm() <= 2 * (rounded - want).norm()
    assert torch.cosine_similarity(got, want).min() >= 0.999


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_on_a_gpu_are_as_close_as_bfloat16(gesso, tmp_path, gpu_kernels, family):
    maker = transformers.AutoModelForSequenceClassification
    run = save(tmp_path, family, maker, num_labels=1, sentence_transformers=RAW_SCORES)
    query, texts = "Is the cat in Paris?", [*TEXTS, *(LONG[:length] for length in range(20, 600, 30))]
    want, rounded = (
        torch.tensor([run(query, text, bfloat16=bfloat16).logits.item() for text in texts])
        for bfloat16 in (False, True)
    )
    got = rerank(gesso, tmp_path, query, texts, "--device", "cuda", "--kernels", gpu_kernels, precision="fast")
    assert (torch.tensor(got) - want).norm() <= 2 * (rounded - want).norm()


def test_long_pairs_are_refused_or_cut_as_tokenizers_cuts_them(gesso, tmp_path):
    maker = transformers.AutoModelForSequenceClassification
    run = save(tmp_path, "bert", maker, num_labels=1, sentence_transformers=RAW_SCORES)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 24}))
    texts = [" ".join(f"{i % 10}" for i in range(count)) for count in (2, 10, 11, 15, 20)]
    for query in texts:
        want = [run(query, text, truncate=24).logits.item() for text in texts]
        assert rerank(gesso, tmp_path, query, texts, "--truncate") == pytest.approx(want, abs=1e-4)
    assert "document 2 of 2: it has 25 tokens" in gesso.fails(
        "rerank", tmp_path, texts[0], "--document", "a", "--document", texts[-1]
    )


def test_pooling_and_prompts_come_from_the_files(gesso, tmp_path):
    run = save(tmp_path, "bert")
    text, prompts = TEXTS[1], {"prompts": {"query": "query: ", "passage": "of "}, "default_prompt_name": "passage"}
    states = run(text).last_hidden_state[0]
    for pooling, want in [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, states[0]),
        ({"pooling_mode": "max"}, states.max(0).values),
        ({"pooling_mode": ["lasttoken"]}, states[-1]),
    ]:
        assert torch.allclose(embed(gesso, write_modules(tmp_path, pooling), texts=[text]), unit(want), atol=1e-5)

    write_modules(tmp_path, config_sentence_transformers=prompts)
    for flags, prompt in [([], "of "), (["--prompt-name", "query"], "query: ")]:
        want = unit(run(prompt + text).last_hidden_state[0].mean(0))
        assert torch.allclose(embed(gesso, tmp_path, *flags, texts=[text]), want, atol=1e-5)
    assert "it has query, passage" in gesso.fails("embed", tmp_path, "--prompt-name", "title", "--text", text)

    write_modules(tmp_path, {"include_prompt": False}, sentence_bert_config={"max_seq_length": 8})
    want = unit(run("query: " + text, truncate=8).last_hidden_state[0, 3:].mean(0))
    assert torch.allclose(embed(gesso, tmp_path, "--prompt-name", "query", "--truncate", texts=[text]), want, atol=1e-5)
    assert "holds 8" in gesso.fails("embed", tmp_path, "--text", LONG)
    assert len(embed(gesso, tmp_path, "--context", 1000, texts=[LONG])) == 1
    assert "holds 258" in gesso.fails("embed", tmp_path, "--context", 1000, "--text", LONG * 2)


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "nomic_bert", "modernbert"])
def test_a_masked_language_model_embeds_only_with_pooling(gesso, tmp_path, family):
    run = save(tmp_path, family, transformers.AutoModelForMaskedLM)
    error = gesso.fails("embed", tmp_path, "--text", "a")
    assert "all-MiniLM-L6-v2" in error and "--pooling" in error
    want = unit(run(TEXTS[1]).hidden_states[-1][0, 0])
    assert torch.allclose(embed(gesso, tmp_path, "--pooling", "cls", texts=TEXTS[1:2]), want, atol=1e-5)

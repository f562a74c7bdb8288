"""Small random encoders with published tokenizers, through llama.cpp's converter, against transformers.
LLAMA_CPP names a folder with llama.cpp's source."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-slow`")
transformers = pytest.importorskip("transformers")

from support.encoders import write_modules  # noqa: E402

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
HAS_CONVERTER = (SOURCE / "convert_hf_to_gguf.py").exists()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_CONVERTER, reason="needs LLAMA_CPP")]

SIZES = dict(hidden_size=64, num_attention_heads=2, intermediate_size=96, num_hidden_layers=3)
BERT, XLMR = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"
MODERNBERT = "answerdotai/ModernBERT-base"
# The converter takes Nomic's own names for the settings.
NOMIC = dict(n_positions=8192, activation_function="swiglu", causal=False, prenorm=False, rotary_emb_fraction=1.0)
NOMIC |= dict(qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, rotary_emb_interleaved=False)
NOMIC |= dict(rotary_emb_scale_base=None)
XLMR_SETTINGS = dict(vocab_size=250002, type_vocab_size=1, pad_token_id=1, max_position_embeddings=514)
# A model's type, whose tokenizer it has, its settings, and how it is pooled, or None for a reranker.
CASES = {
    "bert": ("bert", BERT, {}, "cls"),
    "nomic": ("nomic_bert", BERT, NOMIC, "mean"),
    "xlm-r": ("xlm-roberta", XLMR, XLMR_SETTINGS, "mean"),
    "xlm-r-reranker": ("xlm-roberta", XLMR, XLMR_SETTINGS, None),
    "modernbert": ("modernbert", MODERNBERT, dict(local_attention=8), "mean"),
    "modernbert-reranker": ("modernbert", MODERNBERT, dict(local_attention=8, classifier_pooling="mean"), None),
}
TEXT = "Hello, World's unaffable 12345 \n\n\t x    e\u0301 É ① 🎨 日本語 ##ing"
CONVERT = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
for folder in folders:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def random_model(case):
    model_type, _, settings, pooling = CASES[case]
    torch.manual_seed(0)
    maker = transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification
    labels = {} if pooling else {"num_labels": 1}
    model = maker.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | settings | labels))
    for name, tensor in model.named_parameters():
        tensor.data = torch.randn_like(tensor) * (0.5 if "bias" in name else 0.15) + ("orm" in name or "_ln" in name)
    return model.eval().requires_grad_(False)


def test_encoders(gesso, hub_model, tmp_path):
    """One test, since the converter takes long to start."""
    root = tmp_path / "converted"
    for case, (_, tokenizer, _, pooling) in CASES.items():
        random_model(case).save_pretrained(root / case)
        for name in ["tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"]:
            if (hub_model(tokenizer) / name).exists():
                shutil.copy(hub_model(tokenizer) / name, root / case)
        if pooling:
            write_modules(root / case, {"pooling_mode": pooling})
    subprocess.run([sys.executable, "-c", CONVERT, SOURCE, *root.iterdir()], check=True)

    for case, (*_, pooling) in CASES.items():
        file, model = root / f"{case}.gguf", random_model(case)
        theirs = tokenizers.Tokenizer.from_file(str(root / case / "tokenizer.json"))
        theirs.no_padding()
        ids = theirs.encode(TEXT).ids
        assert gesso.run("tokenize", file, "--json", stdin=TEXT.encode()).json["ids"] == ids, case
        if pooling:
            states = model(torch.tensor([ids])).last_hidden_state[0]
            want = torch.nn.functional.normalize(states[0] if pooling == "cls" else states.mean(0), dim=0)
            got = json.loads(gesso.run("embed", file, "--precision", "exact", "--text", TEXT).out)
            assert got == pytest.approx(want.tolist(), abs=1e-4), case
        else:
            want = model(torch.tensor([theirs.encode("Who?", TEXT).ids])).logits.sigmoid().item()
            got = gesso.run("rerank", file, "Who?", "--document", TEXT, "--precision", "exact", "--json").json
            assert got["results"][0]["relevance_score"] == pytest.approx(want, abs=1e-4), case

"""The logits of Gemma 4's assistant, Qwen3.5's MTP head and DiffusionGemma's causal mode, against their references."""

import json
import shutil

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")
transformers = pytest.importorskip("transformers")

from support import llama_cpp, reference  # noqa: E402
from support.families import FAMILIES, SECTIONS, build  # noqa: E402
from support.serving import COMPLETIONS, MODELS, Server  # noqa: E402
from support.tensors import read_tensors  # noqa: E402

pytestmark = pytest.mark.reference

VOCABULARY, DRAFTS = 2048, 4
# With this many tokens cached, the window starts a page, and the page before it has been freed.
CACHED = 2 * 64 + 47


class Assistant:
    """transformers' model. It stands at the position of the hidden state that it is given, as in vLLM and mlx-vlm."""

    def __init__(self, family, folder, clusters=False, **changes):
        fields = {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
        self.target, self.prompt, _ = build(family, **fields, **changes)
        text = FAMILIES[family][1] | {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 4}
        text |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "num_kv_shared_layers": 4}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
        config = transformers.Gemma4AssistantConfig(
            text_config=text,
            backbone_hidden_size=128,
            use_ordered_embeddings=clusters,
            num_centroids=32,
            centroid_intermediate_top_k=12,
        )
        self.head = reference.random_model(transformers.Gemma4AssistantForCausalLM, config)
        if clusters:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
        self.target.save_pretrained(folder)
        self.head.save_pretrained(folder / "assistant")
        self.settings = {"draft_model": str(folder / "assistant")}

    def start(self, ids):
        """Gives a function from a token to its logits, which is first called with the token after these."""
        cache = transformers.DynamicCache()
        out = self.target.model(torch.tensor([ids]), past_key_values=cache, return_shared_kv_states=True)
        hidden, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
        kept = self.target.config.sliding_window - 1  # all that a sliding layer's cache holds between passes
        shared["sliding_attention"] = [states[:, :, -kept:] for states in shared["sliding_attention"]]

        def step(token):
            nonlocal hidden
            x = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            out = self.head(inputs_embeds=x, position_ids=torch.tensor([[len(ids) - 1]]), shared_kv_states=shared)
            hidden, logits = out.last_hidden_state, out.logits[0, 0].float()
            masked = self.head.config.use_ordered_embeddings and logits == logits.min()
            return logits.masked_fill(torch.as_tensor(masked), -np.inf)

        return step


class Mtp:
    """transformers has no such head, so this is a one-layer model of its own behind the head's formula."""

    def __init__(self, family, folder, **changes):
        changes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4} | SECTIONS
        self.target, self.prompt, _ = build(family, vocab_size=VOCABULARY, **changes)
        self.head, _, _ = build(family, vocab_size=8, num_hidden_layers=1, layer_types=["full_attention"], **changes)
        self.fc = (torch.randn(128, 256) / 16).bfloat16().float()
        self.norms = torch.rand(2, 128) * 0.4 - 0.2
        for norm in [self.norms, *(t for t in self.head.parameters() if t.ndim == 1)]:
            norm.mul_(128).round_().div_(128)  # mlx-vlm adds the 1 in bfloat16
        tensors = {f"mtp.{name}": t for name, t in self.head.model.state_dict().items() if "embed" not in name}
        tensors |= {"mtp.fc.weight": self.fc, "mtp.pre_fc_norm_embedding.weight": self.norms[0]}
        tensors |= {"mtp.pre_fc_norm_hidden.weight": self.norms[1]}
        reference.save(self.target, folder, reference.stored_tensors(self.target) | tensors)
        self.settings = {}

    def start(self, ids):
        hidden, tokens = self.target.model(torch.tensor([ids])).last_hidden_state, list(ids[1:])

        def step(token):
            nonlocal hidden
            tokens.append(token)
            inputs = self.target.get_input_embeddings()(torch.tensor([tokens])), hidden
            normed = [torch.rms_norm(x.float(), [128], 1 + w, 1e-6) for x, w in zip(inputs, self.norms, strict=True)]
            x = torch.cat(normed, -1).to(hidden.dtype) @ self.fc.T.to(hidden.dtype)
            last = self.head.model(inputs_embeds=x).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            return self.target.lm_head(last)[0, 0].float()

        return step


HEADS = {
    "assistant": lambda folder: Assistant("gemma4-moe", folder, top_k_experts=6, tie_word_embeddings=False),
    "assistant-clusters": lambda folder: Assistant("gemma4-e2b", folder, clusters=True),
    "mtp": lambda folder: Mtp("qwen3_5", folder),
    "mtp-moe": lambda folder: Mtp("qwen3_5_moe", folder, num_experts_per_tok=6),
}


def reference_logits(pair):
    step = pair.start(pair.prompt[:CACHED])
    return torch.stack([step(token) for token in pair.prompt[CACHED : CACHED + DRAFTS]]).numpy()


def gesso_logits(build_dir, folder, pair, **settings):
    settings = pair.settings | {"drafts": True, "outputs": DRAFTS} | settings
    return reference.gesso_logits(build_dir, folder, pair.prompt[: CACHED + DRAFTS], **settings)


@pytest.mark.parametrize("head", HEADS)
def test_exact_logits(build_dir, tmp_path, head):
    pair = HEADS[head](tmp_path)
    want = reference_logits(pair)
    for chunk in (CACHED, 23):
        got = gesso_logits(build_dir, tmp_path, pair, precision="exact", chunk=chunk)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("head", HEADS)
def test_logits_on_a_gpu_are_as_close_as_bfloat16(build_dir, tmp_path, gpu_kernels, head):
    def error(got):
        """Rounding may swap a cluster, so this is over the tokens that both allow."""
        both = np.isfinite(got) & np.isfinite(want)
        assert both.sum() > 0.8 * np.isfinite(want).sum()
        return reference.row_error(np.where(both, got, 0), np.where(both, want, 0))

    pair = HEADS[head](tmp_path)
    want = reference_logits(pair)
    reference.to_bfloat16(pair.target), reference.to_bfloat16(pair.head)
    theirs = error(reference_logits(pair))
    for chunk in (CACHED, 1):
        assert (
            error(gesso_logits(build_dir, tmp_path, pair, device="cuda", kernels=gpu_kernels, chunk=chunk))
            <= 2 * theirs
        )


def expected_counts(pair, prompt, reply, bias):
    """Replays a greedy reply's rounds of two drafts with the reference head."""
    counts, done = {"drafted": 0, "accepted": 0, "rounds": 0}, 1
    while (length := min(2, len(reply) - done - 1)) > 0:
        step, token, accepted = pair.start(prompt + reply[: done - 1]), reply[done - 1], 0
        while accepted < length and (token := int((step(token) + bias).argmax())) == reply[done + accepted]:
            accepted += 1
        counts = {name: counts[name] + more for name, more in zip(counts, (length, accepted, 1), strict=True)}
        done += accepted + 1
    return counts


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("head", "tokens"), [("assistant", [1300, 1400]), ("mtp", [600, 800])], ids=["assistant", "mtp"]
)
def test_a_server_accepts_what_the_reference_would_draft(tmp_path, head, tokens, device):
    """With two tokens to choose from, a random head is right half of the time, but which half shows its inputs. The
    second reply resumes from the prefix cache."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    pair = HEADS[head](tmp_path)
    shutil.copy(MODELS / "tiny-gemma4/tokenizer.json", tmp_path)
    flags = ["--device", device, "--prefill-step-size", 32, *["--precision", "exact"] * (device == "cpu")]
    flags += [word for folder in pair.settings.values() for word in ("--draft-model", folder)]
    prompt, bias = pair.prompt[:70], torch.zeros(VOCABULARY).index_fill(0, torch.tensor(tokens), 50)
    body = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "logit_bias": dict.fromkeys(tokens, 50)}
    body |= {"num_draft_tokens": 2, "return_token_ids": True}
    with Server(tmp_path, *flags) as server:
        cold, warm = (server.post(COMPLETIONS, body).json for _ in range(2))
    want = expected_counts(pair, prompt, cold["choices"][0]["token_ids"], bias)
    assert 5 < want["accepted"] < want["drafted"] - 5
    assert cold["usage"]["speculation"] == (want if device == "cpu" else pytest.approx(want, abs=4))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert device == "cuda" or warm["usage"]["speculation"] == want


@pytest.mark.parametrize("head", ["mtp", "mtp-moe"])
def test_a_conversion_keeps_the_mtp_head(gesso, build_dir, tmp_path, head):
    """Unrelated logits would be 1.4 apart. Rounding to 8 bits moves those of a random Qwen3.5 by up to 0.25."""
    pair = HEADS[head](tmp_path / "source")
    shutil.copy(MODELS / "tiny-gemma4/tokenizer.json", tmp_path / "source")
    want = reference_logits(pair)

    def convert(source, name, *flags):
        gesso.run("convert", tmp_path / source, "--output", tmp_path / name, *flags)
        return gesso_logits(build_dir, tmp_path / name, pair, precision="exact")

    np.testing.assert_allclose(convert("source", "floats", "--dequantize"), want, rtol=0, atol=1e-3)
    quantized = convert("source", "8bit", "--bits", 8, "--n-calibration", 1)
    assert "mtp.fc.scales" in read_tensors(tmp_path / "8bit") and reference.row_error(quantized, want) < 0.25
    expanded = convert("8bit", "expanded", "--dequantize", "--dtype", "float32")
    np.testing.assert_allclose(expanded, quantized, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["mtp", "mtp-moe"])
def test_mlx_loads_a_conversion_with_an_mtp_head(gesso, build_dir, tmp_path, head):
    mx = pytest.importorskip("mlx.core", reason="needs mlx-lm: run `make test-slow`")
    from mlx_lm.utils import load_model

    pair = HEADS[head](tmp_path / "source")
    gesso.run("convert", tmp_path / "source", "--output", tmp_path / "out", "--bits", 8, "--dtype", "float32")
    want = np.array(load_model(tmp_path / "out")[0](mx.array([pair.prompt[:60]]))[0])
    got = reference.gesso_logits(build_dir, tmp_path / "out", pair.prompt[:60], precision="exact")
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.slow
@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("head", ["mtp", "mtp-moe"])
def test_mtp_from_llama_cpps_converter(build_dir, tmp_path, head):
    """It writes the head within the model's file, or as a file of its own."""
    source, whole, alone = (tmp_path / name for name in ["source", "whole.gguf", "mtp.gguf"])
    pair = HEADS[head](source)
    llama_cpp.save(pair.target, "qwen3_5", tmp_path / "tokenized")
    for file in (tmp_path / "tokenized").glob("*.json"):
        shutil.copy(file, source)
    llama_cpp.convert([(source, whole, "f32"), (source, alone, "f32", "--mtp")])
    want = reference_logits(pair)
    for settings in {}, {"draft_model": str(alone)}:
        got = gesso_logits(build_dir, whole, pair, precision="exact", **settings)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


def test_causal_logits_of_a_diffusion_model(build_dir, tmp_path):
    """They are transformers' encoder, through its head and its cap."""
    model, prompt, _ = build("diffusion_gemma")
    model.save_pretrained(tmp_path)
    cap = model.config.text_config.final_logit_softcapping
    hidden = model.model.encoder(input_ids=torch.tensor([prompt])).last_hidden_state[0]
    want = cap * torch.tanh(model.lm_head(hidden) / cap)
    got = reference.gesso_logits(build_dir, tmp_path, prompt, precision="exact", chunk=23)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["mtp", "mtp-moe"])
def test_mtp_against_mlx_vlm(build_dir, tmp_path, head):
    """mlx-vlm splits the head off and runs it. gesso must agree, both within the checkpoint and from those files."""
    mx = pytest.importorskip("mlx.core", reason="needs mlx-vlm: run `make test-slow`")
    from mlx_vlm.speculative.drafters.qwen3_5_mtp import Model, ModelConfig
    from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import split_qwen3_5_mtp

    pair = HEADS[head](tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": config}))
    split = tmp_path / "split"
    split_qwen3_5_mtp(str(tmp_path), str(split))
    (tmp_path / "config.json").write_text(json.dumps(config))
    drafter = Model(ModelConfig.from_dict(json.loads((split / "config.json").read_text())))
    drafter.load_weights(
        [(name, w.astype(mx.float32)) for name, w in mx.load(str(split / "model.safetensors")).items()]
    )

    table, lm_head = (mx.array(m.weight.numpy()) for m in (pair.target.model.embed_tokens, pair.target.lm_head))
    hidden = mx.array(pair.target.model(torch.tensor([pair.prompt[:CACHED]])).last_hidden_state.numpy())
    cache, position, want = drafter.make_cache(), 0, []
    for end in range(CACHED + 1, CACHED + DRAFTS + 1):
        tokens = mx.array([pair.prompt[position + 1 : end]])
        hidden = drafter._forward_hidden(table[tokens], hidden, cache, mx.arange(position, end - 1)[None])[:, -1:]
        position = end - 1
        want.append(np.array(hidden[0, 0] @ lm_head.T))
    for settings in ({}, {"draft_model": str(split)}):
        got = gesso_logits(build_dir, tmp_path, pair, precision="exact", **settings)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)

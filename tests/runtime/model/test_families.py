"""Every family's logits against transformers, on small random checkpoints."""

import copy
import itertools
import json

import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")
transformers = pytest.importorskip("transformers")

from support import family_table, masked, reference  # noqa: E402
from support.families import FAMILIES, LONGROPE, PROMPT_TOKENS, VOCABULARY, build  # noqa: E402

pytestmark = pytest.mark.reference
CASES = family_table.cases(lambda row: "transformers" in row["Reference"])
MASKED_CASES = family_table.cases(lambda row: row["Reference"] == "mlx-vlm")


def check_exact(build_dir, folder, model, prompt, canvas, chunks=(PROMPT_TOKENS,)):
    want = reference.reference_logits(model, prompt, canvas)
    for chunk in chunks:
        got = reference.gesso_logits(build_dir, folder, prompt, canvas, precision="exact", chunk=chunk)
        assert abs(got - want).max() <= 1e-3, f"in chunks of {chunk}"


def save_gpt_oss_in_mxfp4(model, folder):
    """Random codes in the published layout. The model gets what transformers expands them to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, packed = reference.stored_tensors(model), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name)
        experts, cols, rows = weight.shape
        blocks = torch.randint(0, 256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(0, 3, blocks.shape[:3], dtype=torch.uint8) + (123 if "gate" in name else 117)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.save_pretrained(folder)
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    reference.save_file({name: t.bfloat16() for name, t in tensors.items()} | packed, folder / "model.safetensors")


def edit_config(folder, edit):
    (folder / "config.json").write_text(json.dumps(edit(json.loads((folder / "config.json").read_text()))))


@pytest.mark.parametrize("family", CASES)
def test_exact_logits_whole_and_in_chunks(build_dir, tmp_path, family):
    model, prompt, canvas = build(family)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    check_exact(build_dir, tmp_path, model, prompt, canvas, chunks=(PROMPT_TOKENS, 64, 23, 1))


@pytest.mark.parametrize("family", [name for name in CASES if name != "diffusion_gemma"])
@pytest.mark.parametrize("bits", [None, 4])
def test_logits_on_a_gpu_are_as_close_as_bfloat16(build_dir, tmp_path, gpu_kernels, family, bits):
    # A recurrent state carries each expert that rounding swaps to every later row, so here none can be swapped.
    # In bfloat16, gemma4-moe's fifth row has a near tie, and a swap that early reaches most rows through attention.
    every_expert = {"num_experts_per_tok": 6} if family == "qwen3_5_moe" else {}
    if family == "gpt_oss":
        every_expert = {"num_experts_per_tok": 6}
    if family == "gemma4-moe" and not bits:
        every_expert = {"top_k_experts": 6}
    model, prompt, _ = build(family, **every_expert)
    floats = ("conv1d", "conv.conv", "_bias")
    if family == "gpt_oss" and bits:
        save_gpt_oss_in_mxfp4(model, tmp_path)
    else:
        reference.save(model, tmp_path, formats=bits and (lambda name: None if name.endswith(floats) else (bits, 64)))
    want = reference.reference_logits(model, prompt)
    theirs = reference.row_error(reference.reference_logits(reference.to_bfloat16(model), prompt), want)
    assert theirs < 0.05
    for chunk in (PROMPT_TOKENS, 1):
        got = reference.gesso_logits(build_dir, tmp_path, prompt, device="cuda", kernels=gpu_kernels, chunk=chunk)
        assert reference.row_error(got, want) <= 1.5 * theirs


@pytest.mark.parametrize("family", ["qwen3", "gemma4-dense"])
@pytest.mark.parametrize("kv_bits", [4, 8])
def test_a_quantized_cache_costs_as_much_on_a_gpu_as_on_the_cpu(build_dir, tmp_path, gpu_kernels, family, kv_bits):
    model, prompt, _ = build(family)
    reference.save(model, tmp_path)
    want = reference.reference_logits(model, prompt)
    rounding = reference.row_error(reference.reference_logits(reference.to_bfloat16(model), prompt), want)
    cost = reference.row_error(reference.gesso_logits(build_dir, tmp_path, prompt, kv_bits=kv_bits), want)
    for chunk in (PROMPT_TOKENS, 1):
        gpu = {"device": "cuda", "kernels": gpu_kernels, "chunk": chunk, "kv_bits": kv_bits}
        error = reference.row_error(reference.gesso_logits(build_dir, tmp_path, prompt, **gpu), want)
        assert cost / 1.5 <= error <= 1.5 * (cost + rounding)


def test_float16_weights_and_the_older_rope_fields(build_dir, tmp_path):
    model, prompt, _ = build("llama3")
    for parameter in model.parameters():
        parameter.copy_(parameter.half())
    model.config.save_pretrained(tmp_path)
    reference.save_file({name: t.half() for name, t in model.state_dict().items()}, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_exact(build_dir, tmp_path, model, prompt, None)


@pytest.mark.parametrize("family", ["qwen3", "diffusion_gemma", "gemma4-e2b"])
def test_every_affine_format_mixed_by_module(build_dir, tmp_path, family):
    model, prompt, canvas = build(family)
    formats = itertools.cycle([*itertools.product((2, 3, 4, 5, 6, 8), (32, 64, 128)), None])
    reference.save(model, tmp_path, formats=lambda _: next(formats))
    check_exact(build_dir, tmp_path, model, prompt, canvas)


@pytest.mark.parametrize("layout", ["mlx-lm", "one module each"])
def test_expert_layouts(build_dir, tmp_path, layout):
    model, prompt, _ = build("gemma4-moe")
    tensors = {}
    for name, tensor in reference.stored_tensors(model).items():
        name = "language_model." + name if layout == "mlx-lm" else name
        module, _, leaf = name.rpartition(".")
        if not module.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = {leaf: tensor}
        if leaf == "gate_up_proj":
            parts = dict(zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1), strict=True))
        for part, values in parts.items():
            if layout == "mlx-lm":
                tensors[f"{module}.switch_glu.{part}.weight"] = values
            else:
                tensors |= {f"{module}.{expert}.{part}.weight": rows for expert, rows in enumerate(values)}
    reference.save(model, tmp_path, tensors, formats=lambda module: (4, 64) if ".experts." in module else None)
    check_exact(build_dir, tmp_path, model, prompt, None)


@pytest.mark.parametrize("family", ["gemma4-moe", "diffusion_gemma"])
@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
def test_fused_packed_experts(build_dir, tmp_path, family, kind):
    """Random codes in compressed-tensors' formats, lowest bits first, and transformers on what they stand for."""
    model, prompt, canvas = build(family)
    tensors, packed = reference.stored_tensors(model), {}
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors.pop(name)
        codes, group = torch.randint(0, 16, weight.shape), 32 if kind == "int4" else 16
        scales = torch.empty(*weight.shape[:2], weight.shape[2] // group).uniform_(1, 2)
        pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        if kind == "int4":
            scales, values = (scales / 64).bfloat16(), codes - 8
            packed |= {f"{name}_packed": pairs.view(torch.int32), f"{name}_shape": torch.tensor(weight.shape)}
        else:
            scales, divisors = scales.to(torch.float8_e4m3fn), 32.0 + torch.arange(len(weight))
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values = torch.cat([magnitudes, -magnitudes])[codes] / divisors[:, None, None]
            packed |= {f"{name}_packed": pairs, f"{name}_global_scale": divisors}
        packed[f"{name}_scale"] = scales
        weight.copy_(values * scales.float().repeat_interleave(group, -1))
    reference.save(model, tmp_path, tensors)
    reference.save_file({name: t.bfloat16() for name, t in tensors.items()} | packed, tmp_path / "model.safetensors")
    check_exact(build_dir, tmp_path, model, prompt, canvas)


def test_yarn_as_model_cards_add_it(build_dir, tmp_path):
    model, prompt, _ = build("qwen3-yarn")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_exact(build_dir, tmp_path, model, prompt, None)  # the prompt is longer than max_position_embeddings


def test_shared_layers_ignore_keys_of_their_own(build_dir, tmp_path):
    model, prompt, _ = build("gemma4-e2b")
    tensors = reference.stored_tensors(model)
    for module in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.4.self_attn.{module}.weight"] = tensors[f"model.layers.0.self_attn.{module}.weight"] + 1
    reference.save(model, tmp_path, tensors)
    check_exact(build_dir, tmp_path, model, prompt, None)


@pytest.mark.parametrize("family", ["gemma4-e2b", "qwen3_5"])
def test_the_last_row_after_chunks_with_no_output(build_dir, tmp_path, family):
    """Such chunks stop at the last layer that caches anything."""
    model, prompt, _ = build(family)
    model.save_pretrained(tmp_path)
    got = reference.gesso_logits(build_dir, tmp_path, prompt, precision="exact", chunk=50, outputs=PROMPT_TOKENS // 10)
    assert abs(got - reference.reference_logits(model, prompt)[-len(got) :]).max() <= 1e-3


def test_qwen3_5_with_its_tower_and_draft_head(build_dir, tmp_path):
    fields = copy.deepcopy(FAMILIES["qwen3_5_moe"][1])
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5MoeConfig(text_config=fields, vision_config=tower | {"num_position_embeddings": 16})
    model = reference.random_model(transformers.Qwen3_5MoeForConditionalGeneration, config)
    reference.save(model, tmp_path, reference.stored_tensors(model) | {"mtp.fc.weight": torch.ones(8, 8)})
    check_exact(build_dir, tmp_path, model, reference.random_ids(PROMPT_TOKENS, VOCABULARY, seed=3), None)


@pytest.mark.parametrize("family", MASKED_CASES)
def test_exact_logits_of_a_masked_model(build_dir, tmp_path, family):
    want = masked.their_logits(masked.build(family, tmp_path), family)
    for chunk in (256, 64, masked.BLOCK if family == "llada2" else 23):
        assert abs(masked.our_logits(build_dir, tmp_path, precision="exact", chunk=chunk) - want).max() <= 1e-3, chunk


@pytest.mark.parametrize("family", MASKED_CASES)
def test_a_masked_model_on_a_gpu_is_as_close_as_bfloat16(build_dir, tmp_path, gpu_kernels, family):
    model = masked.build(family, tmp_path, num_experts=8, num_experts_per_tok=8, topk_group=4)  # so none is swapped
    want = masked.their_logits(model, family)
    theirs = reference.row_error(masked.their_logits(reference.to_bfloat16(model), family), want)
    assert theirs < 0.05
    for chunk in (256, masked.BLOCK):
        got = masked.our_logits(build_dir, tmp_path, device="cuda", kernels=gpu_kernels, chunk=chunk)
        assert reference.row_error(got, want) <= 1.5 * theirs
        assert reference.row_error(got[-masked.BLOCK :], want[-masked.BLOCK :]) <= 1.5 * theirs


def test_gpt_oss_as_it_is_published(gesso, build_dir, tmp_path):
    model, prompt, _ = build("gpt_oss")
    save_gpt_oss_in_mxfp4(model, tmp_path / "source")
    gesso.run("convert", tmp_path / "source", "--output", tmp_path / "expanded", "--dequantize")
    for folder in ("source", "expanded"):
        check_exact(build_dir, tmp_path / folder, model, prompt, None)
    fast = reference.gesso_logits(build_dir, tmp_path / "source", prompt)
    assert reference.row_error(fast, reference.reference_logits(model, prompt)) < 0.05


def test_longrope_within_the_trained_length(build_dir, tmp_path):
    """transformers chooses the divisors by the sequence's length, and gesso by the context."""
    model, prompt, _ = build("phi4-mini")
    model.save_pretrained(tmp_path)
    got = reference.gesso_logits(build_dir, tmp_path, prompt[:100], precision="exact", context=128)
    assert abs(got - reference.reference_logits(model, prompt[:100])).max() <= 1e-3


@pytest.mark.parametrize("family", ["gemma3", "phi4-mini"])
def test_rope_fields_as_published(build_dir, tmp_path, family):
    model, prompt, _ = build(family)
    model.save_pretrained(tmp_path)
    if family == "gemma3":
        older = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 2e4}
    else:
        older = {"rope_scaling": {"type": "longrope"} | {k: LONGROPE[k] for k in ("short_factor", "long_factor")}}
        older |= {"partial_rotary_factor": 0.75, "sliding_window": 262144}
    edit_config(tmp_path, lambda config: config | older | {"rope_parameters": None, "layer_types": None})
    check_exact(build_dir, tmp_path, model, prompt, None)


@pytest.mark.parametrize(
    ("outer", "family"), [("Gemma3", "gemma3"), ("Mistral3", "mistral"), ("Mistral3", "ministral3")]
)
def test_a_text_model_beside_a_tower_that_is_not_run(build_dir, tmp_path, outer, family):
    text = build(family)[0].config
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{outer}Config")(
        text_config=text, vision_config=tower, tie_word_embeddings=text.tie_word_embeddings
    )
    model = reference.random_model(getattr(transformers, f"{outer}ForConditionalGeneration"), config)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config | {"tie_word_embeddings": None})  # as Mistral Small's leaves it out
    check_exact(build_dir, tmp_path, model, reference.random_ids(PROMPT_TOKENS, VOCABULARY, seed=3), None)


def test_the_bfloat16_error_that_bounds_the_fast_paths(models_dir):
    """test_logits.c takes transformers' mean bfloat16 error on the recorded logits to be 0.05."""
    model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(
        models_dir / "tiny-diffusion", dtype=torch.bfloat16
    ).requires_grad_(False)
    errors = []
    for case in json.loads((models_dir / "expected" / "tiny-diffusion.logits.json").read_text())["cases"]:
        if case["image"]:
            continue
        got = torch.from_numpy(reference.reference_logits(model, case["prompt_ids"], case["canvas"]))
        ids, want = (torch.tensor(case["plain"][k] + case["self_conditioned"][k]) for k in ("top_ids", "top_logits"))
        errors.append((got.gather(1, ids) - want).abs().flatten())
    mean = float(torch.cat(errors).mean())
    print(f"transformers in bfloat16: mean error {mean:.4f}")
    assert 0.04 <= mean <= 0.07

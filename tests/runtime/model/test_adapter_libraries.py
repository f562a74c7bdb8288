"""Adapters that PEFT and mlx-lm wrote give those libraries' logits."""

import json

import numpy as np
import pytest

from support.logits import gesso_logits, row_error

peft = pytest.importorskip("peft", reason="needs PEFT: run `make test-reference`")

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from support import reference  # noqa: E402

FIELDS = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
FIELDS |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MOE = FIELDS | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 24, "global_head_dim": 32}
MOE |= {"num_global_key_value_heads": 1}
PROMPT, CANVAS = reference.random_ids(30, 99, seed=1), reference.random_ids(10, 99, seed=2)
PROJECTIONS = ["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def build(family):
    if family == "diffusion":
        return reference.diffusion_model(MOE)
    if family == "gemma4":
        config = transformers.Gemma4TextConfig(**MOE, enable_moe_block=True, hidden_size_per_layer_input=0)
        return reference.random_model(transformers.Gemma4ForCausalLM, config)
    config = transformers.LlamaConfig(**FIELDS, tie_word_embeddings=family == "tied")
    return reference.random_model(transformers.LlamaForCausalLM, config)


def adapt(family, options, folder):
    """Saves the model and an adapter, and gives PEFT's logits."""
    model, canvas = build(family), CANVAS if family == "diffusion" else None
    reference.save(model, folder)
    plain = reference.reference_logits(model, PROMPT, canvas)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)).requires_grad_(False)
    for name, tensor in adapted.named_parameters():
        if "lora_" in name:
            tensor.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter")
    want = reference.reference_logits(adapted.get_base_model(), PROMPT, canvas)
    assert row_error(plain, want) > 0.01
    return want, canvas


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "use_rslora": True}),
        (
            "llama",
            {"target_modules": PROJECTIONS, "rank_pattern": {"up_proj": 9}, "alpha_pattern": {"1.mlp.up_proj": 2}},
        ),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("gemma4", {"target_modules": [*PROJECTIONS, "embed_tokens", "router.proj"]}),
        ("gemma4", FUSED | {"alpha_pattern": {"experts.down_proj": 20}}),
        ("diffusion", {"target_modules": r".*(language_model|decoder)\..*_proj"}),
        ("diffusion", {"target_modules": r".*decoder\.layers.*_proj"}),
    ],
)
def test_peft(build_dir, tmp_path, family, options):
    want, canvas = adapt(family, options, tmp_path)
    got = gesso_logits(build_dir, tmp_path, PROMPT, canvas, precision="exact", adapters=[str(tmp_path / "adapter")])
    assert abs(got - want).max() <= 1e-3


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["swapped", "one by one"])
def test_pefts_older_layouts_of_experts(build_dir, tmp_path, layout):
    want, _ = adapt("gemma4", FUSED, tmp_path)
    path, experts = tmp_path / "adapter" / "adapter_model.safetensors", MOE["num_experts"]
    tensors = load_file(path)
    for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        a, b = tensors.pop(name).unflatten(0, (experts, -1)), tensors.pop(name.replace("_A", "_B"))
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        if layout == "swapped":
            tensors |= {name: b.mT.flatten(0, 1), name.replace("_A", "_B"): a.permute(2, 1, 0).flatten(1)}
            continue
        projections = ["gate_proj", "up_proj"] if a.shape[2] == MOE["hidden_size"] else ["down_proj"]
        for expert in range(experts):
            for projection, rows in zip(projections, b[expert].chunk(len(projections)), strict=True):
                module = f"{name.partition('.experts')[0]}.experts.{expert}.{projection}"
                tensors |= {module + ".lora_A.weight": a[expert], module + ".lora_B.weight": rows}
    save_file({name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}, path)
    got = gesso_logits(build_dir, tmp_path, PROMPT, precision="exact", adapters=[str(tmp_path / "adapter")])
    assert abs(got - want).max() <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_mlx_lm(gesso, build_dir, models_dir, tmp_path, bits):
    mx = pytest.importorskip("mlx.core")
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
    from mlx_lm.utils import load_model

    folder = tmp_path / "model"
    gesso.run(
        "convert", models_dir / "tiny-gemma4", "--output", folder, "--dtype", "float32", *["--bits", 4] * bool(bits)
    )
    model = load_model(folder, model_config={"vocab_size": 2048})[0].freeze()
    config = {"fine_tune_type": "lora", "num_layers": 3, "lora_parameters": {"rank": 4, "scale": 3.0, "dropout": 0.0}}
    linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"])
    mx.random.seed(0)
    tensors = {name: 0.05 * mx.random.normal(t.shape) for name, t in tree_flatten(model.trainable_parameters())}
    assert any("switch_glu" in name for name in tensors)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = load_adapters(load_model(folder, model_config={"vocab_size": 2048})[0], tmp_path)
    got = gesso_logits(build_dir, folder, PROMPT, precision="exact", adapters=[str(tmp_path)])
    assert abs(got - np.array(model(mx.array([PROMPT]))[0])).max() <= 1e-3

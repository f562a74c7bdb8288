"""Image features, and the logits of prompts with images, against transformers on random checkpoints."""

import json
import shutil

import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")

import numpy as np  # noqa: E402
import transformers  # noqa: E402
from PIL import Image  # noqa: E402

from support import pictures, reference  # noqa: E402
from support.command import ROOT  # noqa: E402
from support.logits import gesso_logits, row_error  # noqa: E402

pytestmark = pytest.mark.reference

IDS = {"boi_token_id": 1, "image_token_id": 2, "eoi_token_id": 0}
# The window is shorter than an image, which the two families treat differently.
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 32,
    "sliding_window": 48,
    "use_bidirectional_attention": "vision",
}
TOWER = {
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "position_embedding_size": 256,
    "standardize": True,
}
SMALL = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320, "num_kv_shared_layers": 1}
PUBLISHED = json.loads((ROOT / "bench/geometry/diffusiongemma-26b-bf16.json").read_text())["vision_config"]


def make_model(family, tower, text=TEXT, device="cpu"):
    if family == "gemma4":
        text = {"hidden_size_per_layer_input": 0} | text
        config = transformers.Gemma4Config(text_config=text, vision_config=dict(tower), **IDS)
        model = reference.random_model(transformers.Gemma4ForConditionalGeneration, config, device)
    else:
        text = text | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=dict(tower), **IDS)
        model = reference.random_model(transformers.DiffusionGemmaForBlockDiffusion, config, device)
    for name, buffer in model.named_buffers():
        if "std_" in name:
            buffer.copy_(buffer.uniform_(0.5, 1.5).bfloat16())
        if name.endswith(("put_min", "put_max")):  # tight enough to clip a good share of the values
            buffer.copy_((buffer.uniform_(0.7, 1.5) * (-1 if name.endswith("min") else 1)).bfloat16())
    return model


def save(model, folder, formats=None):
    seeing = {name: t for name, t in model.state_dict().items() if "vision" in name}
    reference.save(model, folder, reference.stored_tensors(model) | seeing, formats)


def reference_features(model, inputs):
    encoder = getattr(model.model, "encoder", model.model)
    features = encoder.get_image_features(inputs["pixel_values"], inputs["image_position_ids"]).pooler_output
    return torch.cat(list(features)).reshape(-1, model.config.text_config.hidden_size).float().cpu().numpy()


class Scene:
    """A picture in a prompt, as transformers and as gesso take it."""

    def __init__(self, folder, size, tokens, device="cpu"):
        picture = pictures.scene(*size)
        picture.save(folder / "scene.png")
        self.inputs, count = reference.image_inputs([picture], tokens, device)
        self.prompt = [*reference.random_ids(70, 320, 1), 1, *[2] * count, 0, *reference.random_ids(9, 320, 2)]
        self.folder, self.count = folder, count
        self.job = {"image": str(folder / "scene.png"), "image_tokens": tokens, "features": str(folder / "features")}

    def run(self, build_dir, canvas=None, **settings):
        """gesso's features and logits."""
        logits = gesso_logits(build_dir, self.folder, self.prompt, canvas, **self.job, **settings)
        return np.fromfile(self.job["features"], np.float32).reshape(self.count, -1), logits


@pytest.mark.parametrize(
    ("family", "tower", "text", "bits"),
    [
        ("diffusion_gemma", {}, {}, None),
        ("diffusion_gemma", {"standardize": False}, {"use_bidirectional_attention": None}, 4),
        ("gemma4", {}, {}, 8),
        ("gemma4", {"num_key_value_heads": 1}, {"use_bidirectional_attention": None}, None),
        ("gemma4", {"use_clipped_linears": True, "num_key_value_heads": 1}, SMALL, None),
    ],
)
def test_features_and_logits(build_dir, tmp_path, family, tower, text, bits):
    model = make_model(family, TOWER | tower, TEXT | text)
    fits = {
        name.removesuffix(".weight") for name, t in model.named_parameters() if t.ndim == 2 and t.shape[1] % 64 == 0
    }
    save(model, tmp_path, bits and (lambda module: (bits, 64) if "vision" in module and module in fits else None))
    scene = Scene(tmp_path, (300, 170), 70)
    canvas = None if family == "gemma4" else reference.random_ids(16, 320, 3)
    features = reference_features(model, scene.inputs)
    logits = reference.reference_logits(model, scene.prompt, canvas, scene.inputs)

    got_features, got_logits = scene.run(build_dir, canvas, precision="exact", chunk=50)
    assert np.abs(got_features - features).max() <= 1e-3
    assert np.abs(got_logits - logits).max() <= 1e-3
    bfloat16 = row_error(reference_features(reference.to_bfloat16(model), scene.inputs), features)
    assert row_error(scene.run(build_dir, canvas)[0], features) <= 1.5 * bfloat16


def test_a_clipped_tower_and_layer_inputs_on_a_gpu(build_dir, tmp_path, gpu_kernels):
    model = make_model("gemma4", TOWER | {"use_clipped_linears": True}, TEXT | SMALL)
    save(model, tmp_path)
    scene = Scene(tmp_path, (300, 170), 70)

    def outputs_of(model):
        features = reference_features(model, scene.inputs)
        return features, reference.reference_logits(model, scene.prompt, None, scene.inputs)

    wanted, rounded = outputs_of(model), outputs_of(reference.to_bfloat16(model))
    ours = scene.run(build_dir, device="cuda", kernels=gpu_kernels)
    for got, theirs, want in zip(ours, rounded, wanted, strict=True):
        assert row_error(got, want) <= 1.5 * row_error(theirs, want)


def check_gemma4_12b(build_dir, folder, write, **settings):
    embedder = {"mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 80}
    text = {name: value for name, value in TEXT.items() if name != "use_bidirectional_attention"}
    config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=embedder, audio_config={}, **IDS)
    model = reference.random_model(transformers.Gemma4UnifiedForConditionalGeneration, config)
    write(model, folder)
    scene = Scene(folder, (300, 170), 70)
    inputs = reference.prompt_inputs(model, scene.prompt, reference.merge_patches(scene.inputs))

    def outputs_of(model):
        shape = torch.empty(1, len(scene.prompt), 0, dtype=model.dtype)
        masks = model.create_masks_for_generate(config, shape, None, None, None, inputs["mm_token_type_ids"])
        return reference_features(model, inputs), model(**inputs, attention_mask=masks).logits[0].float().numpy()

    wanted = outputs_of(model)
    for got, want in zip(scene.run(build_dir, precision="exact", chunk=50), wanted, strict=True):
        assert np.abs(got - want).max() <= 1e-3
    rounded = outputs_of(reference.to_bfloat16(model))
    for got, theirs, want in zip(scene.run(build_dir, **settings), rounded, wanted, strict=True):
        assert row_error(got, want) <= 1.5 * row_error(theirs, want)


def save_as_mlx(model, folder):
    """With mlx-vlm's names, and the embedder's two matrices in 8 bits."""
    tensors = {}
    for name, tensor in reference.stored_tensors(model).items():
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        tensors[name.replace("embed_vision.p", "vision_embedder.p").replace("multimodal_embedder.", "")] = tensor
    reference.save(model, folder, tensors, lambda module: (8, 64) if module.endswith(("dense", "projection")) else None)


@pytest.mark.parametrize("write", [transformers.PreTrainedModel.save_pretrained, save, save_as_mlx])
def test_gemma4_12b(build_dir, tmp_path, write):
    check_gemma4_12b(build_dir, tmp_path, write)


@pytest.mark.parametrize("write", [save, save_as_mlx])
def test_gemma4_12b_on_a_gpu(build_dir, tmp_path, gpu_kernels, write):
    check_gemma4_12b(build_dir, tmp_path, write, device="cuda", kernels=gpu_kernels)


def test_the_recorded_image(build_dir, models_dir, tmp_path):
    """Its logits hang on a tie between two experts, so transformers is run with the tie broken each way."""
    folder = shutil.copytree(models_dir / "tiny-diffusion", tmp_path / "model")
    model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)
    cases = json.loads((models_dir / "expected" / "tiny-diffusion.logits.json").read_text())["cases"]
    case = next(case for case in cases if case["image"])
    inputs, _ = reference.image_inputs([Image.open(models_dir / "expected" / case["image"])], 70)
    job = {"image": case["image"], "features": str(tmp_path / "features"), "precision": "exact"}
    got = gesso_logits(build_dir, folder, case["prompt_ids"], case["canvas"], **job)
    features = reference_features(model, inputs)
    assert np.abs(np.fromfile(job["features"], np.float32) - features.flatten()).max() <= 1e-3

    def favour_the_runner_up(_module, _inputs, scores):
        scores.scatter_add_(-1, scores.topk(3).indices[..., 2:], torch.full_like(scores, 1e-5))

    as_it_is = reference.reference_logits(model, case["prompt_ids"], case["canvas"], inputs)
    for layer in model.model.encoder.language_model.layers:
        layer.router.proj.register_forward_hook(favour_the_runner_up)
    swapped = reference.reference_logits(model, case["prompt_ids"], case["canvas"], inputs)
    assert min(np.abs(got - want).max() for want in (as_it_is, swapped)) <= 1e-3


def check_published_tower(build_dir, folder, device, tokens, runs):
    model = make_model("diffusion_gemma", PUBLISHED, TEXT | {"hidden_size": 2816}, device)
    scene = Scene(folder, (1024, 768), tokens, device)
    want = reference_features(model, scene.inputs)
    save(model, folder)
    features = {name: scene.run(build_dir, [5], **settings)[0] for name, settings in runs.items()}
    measured = {name: row_error(got, want) for name, got in features.items()}
    worst = {f"{name}_worst": float(np.abs(got - want).max()) for name, got in features.items()}
    print(json.dumps(measured | worst), flush=True)
    theirs = row_error(reference_features(reference.to_bfloat16(model), scene.inputs), want)
    model.model.encoder.vision_tower.encoder.layers[0].mlp.down_proj.linear.weight.zero_()
    save(model, folder)
    faulty = row_error(scene.run(build_dir, [5], **next(iter(runs.values())))[0], want)
    shutil.rmtree(folder)
    print(json.dumps({"transformers_bf16": theirs, "one_mlp_zeroed": faulty}))

    assert theirs < 0.05, "the model is chaotic, so the comparison says nothing"
    assert faulty > 1.5 * theirs, "the comparison does not notice a planted fault"
    assert all(error <= 1.5 * theirs for error in measured.values())
    assert worst.get("exact_worst", 0) <= 1e-3


def test_the_published_tower_on_a_gpu(build_dir, tmp_path, gpu_kernels):
    check_published_tower(build_dir, tmp_path, "cuda", 280, {gpu_kernels: {"device": "cuda", "kernels": gpu_kernels}})


@pytest.mark.slow
def test_the_published_tower_on_the_cpu(build_dir, tmp_path):
    check_published_tower(build_dir, tmp_path, "cpu", 70, {"fast": {}, "exact": {"precision": "exact"}})

"""Vision towers from the mmproj files that llama.cpp's own converter writes, against transformers."""

import copy
import json
import shutil
import subprocess

import gguf
import pytest
import tokenizers

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-slow`")
transformers = pytest.importorskip("transformers")

from support import family_table, pictures, reference  # noqa: E402
from support.families import FAMILIES, SECTIONS  # noqa: E402
from support.gguf_files import TOKENS  # noqa: E402
from support.llama_cpp import GEMMA_TOKENIZER, convert, needs_llama_cpp, save  # noqa: E402
from support.logits import gesso_logits, row_error  # noqa: E402

pytestmark = [pytest.mark.slow, needs_llama_cpp]

CASES = ["gemma4-dense", "gemma4-e4b", "gemma4-12b", "qwen3_5", "qwen3_5_moe"]
PICTURE, IMAGE_TOKENS = (700, 410), 70
QWEN_TOKENS = [*TOKENS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def gemma(case):
    vocabulary = tokenizers.Tokenizer.from_file(str(GEMMA_TOKENIZER / "tokenizer.json")).get_vocab()
    begin, soft, end = (vocabulary[token] for token in ["<|image>", "<|image|>", "<image|>"])
    ids, small = {"boi_token_id": begin, "image_token_id": soft, "eoi_token_id": end}, case == "gemma4-e4b"
    text = FAMILIES[case][1] | {"vocab_size": 2048, "tie_word_embeddings": True}
    text |= {"vocab_size_per_layer_input": 2048, "use_bidirectional_attention": None if small else "vision"}
    inputs, count = reference.image_inputs([pictures.scene(*PICTURE)], IMAGE_TOKENS)
    if case == "gemma4-12b":
        embedder = {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80}
        config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=embedder, audio_config={}, **ids)
        model = reference.random_model(transformers.Gemma4UnifiedForConditionalGeneration, config)
        return model, reference.merge_patches(inputs), [begin, *[soft] * count, end]
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    tower |= {"use_clipped_linears": small, "standardize": not small}
    config = transformers.Gemma4Config(text_config=text, vision_config=tower, **ids)
    model = reference.random_model(transformers.Gemma4ForConditionalGeneration, config)
    for name, buffer in model.named_buffers():
        if "std_" in name or name.endswith(("put_min", "put_max")):
            buffer.uniform_(0.7, 1.5).mul_(-1 if name.endswith("min") else 1)
    return model, inputs, [begin, *[soft] * count, end]


def qwen(case):
    begin, soft, end = range(len(TOKENS), len(QWEN_TOKENS))
    ids = {"vision_start_token_id": begin, "image_token_id": soft, "vision_end_token_id": end}
    # Only a few pairs follow the image's axes, so the published sections would give other logits.
    rope = {"rope_type": "default", "rope_theta": 100.0} | SECTIONS | {"mrope_section": [5, 2, 1]}
    prefix, text = FAMILIES[case][0], FAMILIES[case][1] | {"rope_parameters": rope}
    # As in the published towers, the MLP's width is no multiple of 32, so Q8_0 leaves one matrix in F16.
    tower = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 176, "out_hidden_size": 128}
    tower |= {"num_position_embeddings": 49}
    config = getattr(transformers, prefix + "Config")(text_config=copy.deepcopy(text), vision_config=tower, **ids)
    model = reference.random_model(getattr(transformers, prefix + "ForConditionalGeneration"), config)
    model.model.visual.patch_embed.proj.weight.mul_(1 / 8)  # its inputs are more than its last axis
    inputs = reference.qwen_image_inputs([pictures.scene(*PICTURE)], IMAGE_TOKENS)
    return model, inputs, [begin, *[soft] * (int(inputs["image_grid_thw"].prod()) // 4), end]


def reference_logits(model, prompt, images):
    inputs = reference.prompt_inputs(model, prompt, images)
    if model.config.model_type == "gemma4_unified":  # it leaves its masks to `generate`
        shape, kinds = torch.empty(1, len(prompt), 0), inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, shape, None, None, None, kinds)
    return model(**inputs).logits[0].numpy()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case a folder with its model and towers, its prompt, and the reference's logits."""
    root, cases, jobs = tmp_path_factory.mktemp("towers"), {}, []
    for case in CASES:
        model, inputs, image = (gemma if "gemma" in case else qwen)(case)
        prompt, folder = [*range(300, 330), *image, *range(400, 409)], root / case
        cases[case] = folder, prompt, reference_logits(model, prompt, inputs)
        save(model, case, folder, QWEN_TOKENS)
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
        jobs.append([folder, folder / "model.gguf", "f32", *["--no-mtp"] * ("qwen" in case)])
        jobs += [[folder, folder / f"mmproj-{kind}.gguf", kind, "--mmproj"] for kind in ["f32", "f16", "q8_0"]]
    other = root / "qwen3_5_moe"
    jobs += [[other, other / f"mmproj-{name}.gguf", "f32", "--mmproj", "--model-name", name] for name in ["a", "b"]]
    convert(jobs)
    return cases


def gather(folder, files):
    pictures.scene(*PICTURE).save(folder / "scene.png")
    for number, file in enumerate(files):
        shutil.copy(file, folder / (f"mmproj-{number}.gguf" if number else "model.gguf"))


def logits_with(build_dir, folder, prompt, **settings):
    job = {"image": str(folder / "scene.png"), "image_tokens": IMAGE_TOKENS, "features": str(folder / "features")}
    return gesso_logits(build_dir, folder / "model.gguf", prompt, **job, **settings)


def test_each_family_that_the_docs_list_is_converted():
    for row in family_table.ROWS:
        listed = row["Images"] == "yes" and "GGUF" in row["Formats"]
        assert listed == bool({*family_table.words(row["Test cases"])} & {*CASES}), row["Family"]


@pytest.mark.parametrize("case", CASES)
def test_float32(build_dir, converted, tmp_path, case):
    folder, prompt, want = converted[case]
    gather(tmp_path, [folder / "model.gguf", folder / "mmproj-f32.gguf"])
    assert abs(logits_with(build_dir, tmp_path, prompt, precision="exact") - want).max() <= 1e-3


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
@pytest.mark.parametrize("case", CASES)
def test_the_published_types(build_dir, converted, tmp_path, case, kind):
    """The reference's weights are unrounded. Most rows are the image's, which misread weights would put off by 1."""
    folder, prompt, want = converted[case]
    gather(tmp_path, [folder / "model.gguf", folder / f"mmproj-{kind}.gguf"])
    assert row_error(logits_with(build_dir, tmp_path, prompt), want) <= (0.01 if kind == "f16" else 0.1)


def test_a_quantized_patch_embedding_is_refused(gesso, converted, tmp_path):
    folder = converted["gemma4-12b"][0]
    gather(tmp_path, [folder / "model.gguf", folder / "mmproj-f32.gguf"])
    tower = gguf.GGUFReader(tmp_path / "mmproj-1.gguf", "r+")
    *_, kind, _offset = next(t for t in tower.tensors if t.name == "v.patch_embd.weight").field.parts
    kind[0] = gguf.GGMLQuantizationType.Q8_0
    tower.data.flush()
    assert "v.patch_embd.weight is quantized" in gesso.fails("fit", tmp_path / "model.gguf")


def test_the_most_precise_tower_of_the_models_name_is_taken(build_dir, converted, tmp_path):
    folder, prompt, want = converted["qwen3_5"]
    others = [converted["qwen3_5_moe"][0] / "mmproj-a.gguf", converted["gemma4-dense"][0] / "mmproj-f32.gguf"]
    gather(tmp_path, [folder / "model.gguf", *others, *(folder / f"mmproj-{k}.gguf" for k in ["f16", "f32", "q8_0"])])
    assert abs(logits_with(build_dir, tmp_path, prompt, precision="exact") - want).max() <= 1e-3


def test_towers_of_other_names_are_taken_only_if_they_agree(build_dir, converted, tmp_path, capfd):
    folder, prompt, want = converted["qwen3_5_moe"]
    gather(tmp_path, [folder / "model.gguf", folder / "mmproj-a.gguf", folder / "mmproj-a.gguf"])
    assert abs(logits_with(build_dir, tmp_path, prompt, precision="exact") - want).max() <= 1e-3
    gather(tmp_path, [folder / "model.gguf", folder / "mmproj-a.gguf", folder / "mmproj-b.gguf"])
    with pytest.raises(subprocess.CalledProcessError):
        logits_with(build_dir, tmp_path, prompt)
    assert "mmproj" in capfd.readouterr().err

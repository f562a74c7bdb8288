"""Qwen3.5's images against transformers, on a small random checkpoint."""

import base64
import copy

import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")

import numpy as np  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402

from support import pictures, reference  # noqa: E402
from support.families import QWEN3_5, SECTIONS, VOCABULARY  # noqa: E402
from support.logits import gesso_logits, row_error  # noqa: E402
from support.serving import Server  # noqa: E402

pytestmark = pytest.mark.reference

BEGIN, SOFT, END = 0, 1, 2
TOWER = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 176, "out_hidden_size": 128}
TOWER |= {"num_position_embeddings": 49}


def make_model(**changes):
    rope = {"rope_type": "default", "rope_theta": 100.0} | SECTIONS
    text = QWEN3_5 | {"num_hidden_layers": 4, "rope_parameters": rope} | changes
    ids = {"vision_start_token_id": BEGIN, "image_token_id": SOFT, "vision_end_token_id": END}
    config = transformers.Qwen3_5Config(text_config=copy.deepcopy(text), vision_config=dict(TOWER), **ids)
    model = reference.random_model(transformers.Qwen3_5ForConditionalGeneration, config)
    model.model.visual.patch_embed.proj.weight.mul_(1 / 8)  # its inputs are more than its last axis
    return model


def image_inputs(images, most_tokens):
    """What the model takes, and each image's tokens."""
    made = reference.qwen_image_inputs(images, most_tokens)
    return made, [[BEGIN, *[SOFT] * (int(grid.prod()) // 4), END] for grid in made["image_grid_thw"]]


def features_of(model, inputs):
    return torch.cat(list(model.model.get_image_features(**inputs).pooler_output)).float().numpy()


class Scene:
    def __init__(self, folder, size):
        picture = pictures.scene(*size)
        picture.save(folder / "scene.png")
        self.inputs, [tokens] = image_inputs([picture], 100)
        self.prompt = [*reference.random_ids(30, VOCABULARY, 1), *tokens, *reference.random_ids(40, VOCABULARY, 2)]
        self.job = {"image": str(folder / "scene.png"), "image_tokens": 100, "features": str(folder / "features")}

    def run(self, build_dir, folder, **settings):
        logits = gesso_logits(build_dir, folder, self.prompt, **self.job, **settings)
        return np.fromfile(self.job["features"], np.float32).reshape(-1, 128), logits


@pytest.mark.parametrize("size", [(350, 230), (90, 200), (700, 410)], ids=["kept", "enlarged", "reduced"])
def test_features_and_logits(build_dir, tmp_path, size):
    model, scene = make_model(), Scene(tmp_path, size)
    model.save_pretrained(tmp_path)
    features, logits = scene.run(build_dir, tmp_path, precision="exact", chunk=23)
    assert abs(features - features_of(model, scene.inputs)).max() <= 1e-3
    assert abs(logits - reference.reference_logits(model, scene.prompt, None, scene.inputs)).max() <= 1e-3


def test_mlx_vlms_layout_and_a_conversion(gesso, build_dir, tmp_path):
    model, scene = make_model(), Scene(tmp_path, (350, 230))
    tensors = {name.replace("model.visual.", "vision_tower."): t for name, t in model.state_dict().items()}
    tensors["vision_tower.patch_embed.proj.weight"] = tensors["vision_tower.patch_embed.proj.weight"].permute(
        0, 2, 3, 4, 1
    )
    reference.save(model, tmp_path / "mlx", tensors)
    model.save_pretrained(tmp_path / "source")
    gesso.run("convert", tmp_path / "source", "--output", tmp_path / "ours", "--bits", 8)
    for name in ("mlx", "ours"):
        assert (
            abs(scene.run(build_dir, tmp_path / name, precision="exact")[0] - features_of(model, scene.inputs)).max()
            <= 1e-3
        )


def check_fast(build_dir, folder, **settings):
    model, scene = make_model(), Scene(folder, (350, 230))
    model.save_pretrained(folder)

    def results():
        return features_of(model, scene.inputs), reference.reference_logits(model, scene.prompt, None, scene.inputs)

    wanted = results()
    reference.to_bfloat16(model)
    theirs = results()
    for chunk in (200, 1):
        for got, want, rounded in zip(
            scene.run(build_dir, folder, chunk=chunk, **settings), wanted, theirs, strict=True
        ):
            for rows in (slice(None), slice(-30, None)):  # the last rows are text, whose positions the image has moved
                assert row_error(got[rows], want[rows]) <= 1.5 * row_error(rounded[rows], want[rows])


def test_fast_is_as_close_as_bfloat16(build_dir, tmp_path):
    check_fast(build_dir, tmp_path)


def test_a_gpu_is_as_close_as_bfloat16(build_dir, tmp_path, gpu_kernels):
    check_fast(build_dir, tmp_path, device="cuda", kernels=gpu_kernels)


@pytest.mark.parametrize("layers", [{}, {"layer_types": ["full_attention"] * 4}], ids=["recurrent", "queued ahead"])
def test_a_served_reply_after_two_images(gpu, tmp_path, layers):
    """The reply's positions follow both images, also when they come from the prefix cache."""
    model, images = make_model(**layers), [pictures.scene(350, 230), pictures.scene(200, 380)]
    model.save_pretrained(tmp_path)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(["<b>", "<s>", "<e>", *letters])}, [])
    )
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    question, parts = "Say what these two have in common, and how they differ.", []
    for number, picture in enumerate(images):
        picture.save(tmp_path / f"{number}.png")
        url = "data:image/png;base64," + base64.b64encode((tmp_path / f"{number}.png").read_bytes()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})

    inputs, (first, second) = image_inputs(images, 100)
    prompt, wanted = [*first, *second, *words.encode(question).ids], []
    for _ in range(4):
        logprobs = torch.from_numpy(reference.reference_logits(model, prompt, None, inputs)[-1]).log_softmax(0)
        wanted.append(float(logprobs.max()))
        prompt.append(int(logprobs.argmax()))
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    flags = ["--device", "cuda", "--precision", "exact", "--image-tokens", 100]
    with Server(
        tmp_path, *flags, program=tmp_path / "gesso", **gpu.env, GPU_RUNS_AHEAD=str(tmp_path / "log")
    ) as server:
        for cached in (False, True):
            reply = server.chat(messages, temperature=0, max_tokens=4, logprobs=True)
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > len(first + second)) == cached
            assert [e["logprob"] for e in reply["choices"][0]["logprobs"]["content"]] == pytest.approx(wanted, abs=1e-3)
    assert (tmp_path / "log").exists() == bool(layers)

"""The tiny DiffusionGemma, stored again as publishers store the large one. It must give its recorded replies."""

import json
import shutil

import pytest

from support.serving import MODELS
from support.tensors import read_tensors, write_tensors

SOURCE = MODELS / "tiny-diffusion"
SIDECAR = "optiq/optiq_vision.safetensors"
CASES = json.loads((MODELS / "expected/tiny-diffusion.generation.json").read_text())["cases"]
SEEING = next(case for case in CASES if case["image"])


def describe_the_image(gesso, folder, **options):
    words = ["generate", folder, "What colour is this image?", "--image", MODELS / "expected" / SEEING["image"]]
    return (gesso.fails if options else gesso.run)(*words, "--temperature", 0)


def write_optiq(folder, stored_as, indexed_as, shard):
    """OptiQ drops the prefix of the tower's names."""
    shutil.copytree(SOURCE, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = read_tensors(SOURCE)
    tower = {name.removeprefix("model.encoder."): tensors.pop(name) for name in list(tensors) if "vision" in name}
    (folder / stored_as).parent.mkdir(exist_ok=True)
    write_tensors(folder / stored_as, tower)
    write_tensors(folder / shard, tensors)
    places = dict.fromkeys(tensors, shard) | (dict.fromkeys(tower, indexed_as) if indexed_as else {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("shard", ["model.safetensors", "model-00001-of-00001.safetensors"])
@pytest.mark.parametrize(
    ("stored_as", "indexed_as"),
    [
        (SIDECAR, SIDECAR),
        (SIDECAR, None),
        ("optiq_vision.safetensors", "optiq_vision.safetensors"),
        ("optiq_vision.safetensors", SIDECAR),  # as LM Studio downloads it
    ],
)
def test_optiq_vision_tower(gesso, tmp_path, stored_as, indexed_as, shard):
    folder = write_optiq(tmp_path / "model", stored_as, indexed_as, shard)
    assert describe_the_image(gesso, folder).out == SEEING["text"].rpartition("<channel|>")[2] + "\n"


@pytest.mark.parametrize("place", ["../optiq_vision.safetensors", "optiq/../../optiq_vision.safetensors", "absolute"])
def test_a_path_that_leaves_the_folder_is_refused(gesso, tmp_path, place):
    named = str(tmp_path / "optiq_vision.safetensors") if place == "absolute" else place
    folder = write_optiq(tmp_path / "model", "../optiq_vision.safetensors", named, "model-00001-of-00001.safetensors")
    assert "no file of that folder" in describe_the_image(gesso, folder, refused=True)


def test_a_flat_config(gesso, tmp_path):
    folder = shutil.copytree(SOURCE, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    assert describe_the_image(gesso, folder).out == SEEING["text"].rpartition("<channel|>")[2] + "\n"

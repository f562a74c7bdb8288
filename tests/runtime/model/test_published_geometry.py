"""Six layers of DiffusionGemma 26B-A4B's geometry on a GPU, against transformers in float32.

The weights are random. This needs about 45 GB on the GPU, and 12 GB of temporary files.
"""

import json
import shutil
import struct

import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")

from support import reference  # noqa: E402
from support.command import ROOT  # noqa: E402

pytestmark = pytest.mark.reference

LAYERS, PROMPT_TOKENS, CANVAS = 6, 1500, 256


def published_format(module):
    return (4, 64) if "experts" in module or "self_conditioning" in module else (8, 64)


def skew_routers(model):
    """The first and last layers spread their rows over all 128 experts, and the others favour a few dozen.

    In a layer that spreads evenly, bfloat16 swaps a row's last expert about one time in eight, which moves that row's
    logits by 0.1. With six such layers that is over half of the rows, and the median would measure only those swaps.
    """
    for layer in model.model.decoder.layers[1:-1]:
        weight = layer.router.proj.weight
        ranks = 1 + torch.randperm(len(weight), device=weight.device)
        weight.copy_((weight / ranks[:, None] ** 2).bfloat16())


def logits_and_busiest_expert(model, prompt, canvas):
    chosen = []
    experts = model.model.decoder.layers[0].experts
    hook = experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].flatten()))
    logits = reference.reference_logits(model, prompt, canvas)
    hook.remove()
    return logits, int(torch.cat(chosen).bincount().argmax())


def zero_expert(path, expert):
    """Zeroes the first layer's down projection of one expert, in the file."""
    with path.open("r+b") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        for name, entry in json.loads(file.read(length)).items():
            if "layers.0.experts.down_proj" in name:
                begin, end = entry["data_offsets"]
                size = (end - begin) // entry["shape"][0]
                file.seek(8 + length + begin + expert * size)
                file.write(bytes(size))


@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "4bit"])
def test_logits_are_as_close_as_transformers_in_bfloat16(build_dir, tmp_path, quantized):
    if not torch.cuda.is_available() or torch.cuda.get_device_properties(0).total_memory < 45e9:
        pytest.skip("needs an NVIDIA GPU with 45 GB")
    text = json.loads((ROOT / "bench/geometry/diffusiongemma-26b-bf16.json").read_text())["text_config"]
    text |= {"num_hidden_layers": LAYERS, "layer_types": text["layer_types"][:LAYERS]}
    model = reference.diffusion_model(text, "cuda")
    skew_routers(model)
    reference.save(model, tmp_path, formats=published_format if quantized else None)
    prompt = reference.random_ids(PROMPT_TOKENS, text["vocab_size"], seed=1)
    canvas = reference.random_ids(CANVAS, text["vocab_size"], seed=2)
    want, busiest = logits_and_busiest_expert(model, prompt, canvas)

    def errors(logits):
        """Of the plain pass and of the self-conditioned one."""
        return [reference.row_error(logits[rows], want[rows]) for rows in (slice(CANVAS), slice(CANVAS, None))]

    def ours(kernels):
        return errors(reference.gesso_logits(build_dir, tmp_path, prompt, canvas, device="cuda", kernels=kernels))

    theirs = errors(reference.reference_logits(reference.to_bfloat16(model), prompt, canvas))
    del model
    torch.cuda.empty_cache()
    sets = ["sm90", "sm80"] if torch.cuda.get_device_capability() == (9, 0) else ["sm80"]
    measured = {kernels: ours(kernels) for kernels in sets}
    zero_expert(tmp_path / "model.safetensors", busiest)
    faulty = ours(sets[0])
    shutil.rmtree(tmp_path)
    print(json.dumps({"transformers_bf16": theirs, **measured, "one_expert_zeroed": faulty}))

    for index, baseline in enumerate(theirs):
        assert baseline < 0.05, "the model is chaotic, so the comparison says nothing"
        assert faulty[index] > 1.5 * baseline, "the comparison does not notice a planted fault"
        assert all(error[index] <= 1.5 * baseline for error in measured.values())

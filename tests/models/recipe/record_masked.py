"""Records mlx-vlm's greedy replies with tiny-llada2 and tiny-nemotron, in float32.

python record_masked.py tests/models
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_vlm
import tokenizers
from mlx_vlm.utils import load_model

BLOCK = 32
STORY = "A fox lived by the river. One day it found a boat, and sailed to the sea. "
# The models never saw the last two, so those take many steps.
PROMPTS = ["List the planets.", "Tell me a story.", STORY + "Who found the boat, and where did it go?"]
PROMPTS += ["Tell me the capital.", "Describe the planets as a story."]


def record(model: Any, ids: list[int], **options: Any) -> dict[str, Any]:
    """The reply, and how many passes denoised each block."""
    text = model.language_model
    inner, passes, steps = type(text.model), [0], []
    call = inner.__call__

    def counted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        passes[0] += not keywords.get("use_causal_mask")
        return call(self, *arguments, **keywords)

    def on_result(result: Any) -> bool:
        if result.diffusion_block_complete:
            steps.append(passes[0])
            passes[0] = 0
        return bool(result.token != model.config.eos_token_id)

    inner.__call__ = counted
    # With eos_early_stop, a prompt's end token would end the editing of its block, as it does not in LLaDA 2.1's own sampler.
    early = "editing_threshold" not in options
    tokens = text.generate(mx.array([ids]), eos_early_stop=early, on_result=on_result, **options)[0].tolist()
    inner.__call__ = call
    if model.model_type == "llada2_moe":  # its prompt's blocks and its commits are passes of the same kind
        steps = [count - 1 - (0 if i else len(ids) // BLOCK) for i, count in enumerate(steps)]
    return {"tokens": tokens, "steps": steps}


def main(models: Path) -> None:
    # LLaDA2's steps are gesso's default. One step with no edit ends a block, as in LLaDA 2.1's own sampler.
    editing = {"threshold": 0.5, "editing_threshold": 0.3, "steps": 48, "stability_steps": 1}
    settings: dict[str, list[dict[str, Any]]] = {
        "tiny-llada2": [{"threshold": 0.95}, {"threshold": 0.5}, editing],
        "tiny-nemotron": [{"threshold": 0.9}, {"threshold": 0.999, "steps": 3}],
    }
    for name, variants in settings.items():
        model = load_model(models / name)
        model.set_dtype(mx.float32)
        words = tokenizers.Tokenizer.from_file(str(models / name / "tokenizer.json"))
        cases = []
        for prompt in PROMPTS:
            ids = words.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n").ids
            cases += [{"prompt": prompt, "options": o} | record(model, ids, gen_length=70, **o) for o in variants]
            if name == "tiny-nemotron":
                causal = model.language_model.ar_generate(mx.array([ids]), max_new_tokens=70)[0][0, len(ids) :]
                cases.append({"prompt": prompt, "options": {"decoding": "causal"}, "tokens": causal.tolist()})
        lines = ",\n".join(json.dumps(case) for case in cases)
        text = f'{{"source": "mlx-vlm {mlx_vlm.__version__}", "max_tokens": 70, "cases": [\n{lines}\n]}}\n'
        (models / "expected" / f"{name}.generation.json").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

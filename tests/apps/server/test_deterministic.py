"""With --deterministic, a GPU's reply depends neither on what shares its passes nor on the prefix cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.serving import Server

TOPICS = ["rivers", "a lighthouse", "prime numbers", "bread", "the moon", "an old map", "chess", "winter"]
FORMS = ["Write about {}.", "Tell me a story of {}.", "Explain {} to a child.", "List five facts on {}.", "Why {}?"]
FORMS += ["Sum up, in your own words and at some length, all that you know of {}. " * 9]
PROMPTS = [form.replace("{}", topic) for form in FORMS for topic in TOPICS]


def reply(server, prompt):
    """Two turns, since the second reads from the cache what the first generated. Logprobs show any changed bit."""
    fields = {"temperature": 0, "seed": 1, "max_tokens": 48, "logprobs": True}
    messages = [{"role": "user", "content": prompt}]
    first = server.chat(messages, **fields)["choices"][0]
    messages += [{"role": "assistant", "content": first["message"]["content"]}, {"role": "user", "content": "Go on."}]
    return first, server.chat(messages, **fields)["choices"][0]


def check(model, kernels):
    flags = ["--device", "cuda", "--kernels", kernels, "--deterministic"]
    with Server(model, *flags, "--prompt-cache-bytes", 0) as server:
        alone = [reply(server, prompt) for prompt in PROMPTS]
    with Server(model, *flags, "--prefill-step-size", 200) as server, ThreadPoolExecutor(16) as pool:
        for _ in "cold", "cached":
            together = pool.map(lambda prompt: reply(server, prompt), PROMPTS)
            changed = sum(a != b for a, b in zip(alone, together, strict=True))
            assert changed == 0, f"{changed} of {len(PROMPTS)} replies changed"
        server.check_no_page_leaked()


@pytest.mark.reference
@pytest.mark.parametrize("model", ["tiny-diffusion", "tiny-diffusion-4bit", "tiny-gemma4"])
def test_tiny_models(gpu_kernels, model):
    check(model, gpu_kernels)


@pytest.mark.reference
def test_smollm2(gpu_kernels, smollm2_4bit):
    check(smollm2_4bit, gpu_kernels)

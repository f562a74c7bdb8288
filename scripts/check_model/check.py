"""Compares gesso with transformers on one checkpoint, and prints a table for a bug report. See `make check-model`."""

import argparse
import json
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from reference import DIVISOR, Reference
from weights import UnreadableError

TEXTS = [
    "The ferry left at six, before the fog had lifted. It's 1,250.75 km; don't wait!",
    "def f(x):\n\t\treturn  x**2\n\n\n# done   \n",
    "Le marché ouvre tôt. Der Zug hat Verspätung. 今日は晴れです。 Привет, мир! مرحبا 🎨👩‍🔬",
]
TOOL = {"name": "get_weather", "description": "Gives the weather in a city."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
EARLIER = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello! How can I help you today?"}]
CHATS: list[dict[str, Any]] = [
    {"messages": QUESTION, "enable_thinking": False},
    {"messages": [{"role": "system", "content": "Be brief."}, *EARLIER, *QUESTION], "enable_thinking": True},
    {"messages": QUESTION, "tools": [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]},
]
ROWS, REPLY_TOKENS, LONGEST_WINDOW = 64, 32, 1024
# Medians over rows, since a near tie between two experts may go either way, and changes its row alone.
EXACT_BOUND, FAST_BOUND, FAST_KL_BOUND = 1e-3, 0.15, 1e-2
# Two logits this close may come out in either order.
TIE = 2e-3


class Finding(NamedTuple):
    check: str
    result: str
    passed: bool


@dataclass
class Gesso:
    build: Path
    model: Path

    def run(self, verb: str, *words: object, stdin: str = "") -> Any:
        command = [self.build / "gesso", verb, self.model, "--json", *words]
        return json.loads(output_of(command, stdin))

    def logits(self, prompt: list[int], canvas: list[int] | None, **settings: str) -> torch.Tensor:
        with tempfile.TemporaryDirectory() as scratch:
            job: dict[str, Any] = {"model": str(self.model), "prompt_ids": prompt, "file": f"{scratch}/logits"}
            job |= {"canvas": canvas, "divisor": DIVISOR} if canvas else {"outputs": ROWS}
            Path(scratch, "job.json").write_text(json.dumps(job | settings))
            output_of([self.build / "tests/dump_logits", f"{scratch}/job.json"])
            values = torch.frombuffer(bytearray(Path(job["file"]).read_bytes()), dtype=torch.float32)
        return values.reshape(2 * len(canvas) if canvas else ROWS, -1)


def output_of(command: list[Any], stdin: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=stdin.encode(), capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode().strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout.decode()


def locate(build: Path, name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if "/" in name:
        done = subprocess.run([build / "gesso", "get", name, "--json"], stdout=subprocess.PIPE)
        return Path(json.loads(done.stdout)["path"]) if done.returncode == 0 else sys.exit(done.returncode)
    found = json.loads(output_of([build / "gesso", "ls", name, "--json"]))["models"]
    return Path(found[0]["path"]) if len(found) == 1 else sys.exit(f"{len(found)} downloaded models match {name}")


def render(tokenizer: Any, chat: dict[str, Any]) -> str:
    variables = {name: value for name, value in chat.items() if name != "messages"}
    return str(tokenizer.apply_chat_template(chat["messages"], tokenize=False, add_generation_prompt=True, **variables))


def check_text(gesso: Gesso, tokenizer: Any) -> Iterator[Finding]:
    chats = CHATS if tokenizer.chat_template else []
    prompts = [render(tokenizer, chat) for chat in chats]
    texts = [*TEXTS, *prompts]
    got = [gesso.run("tokenize", "--no-special", stdin=text)["ids"] for text in texts]
    same = sum(ids == tokenizer.encode(text, add_special_tokens=False) for ids, text in zip(got, texts, strict=True))
    yield Finding("Tokens", f"{same} of {len(texts)} texts equal", same == len(texts))
    variables = [chat | {"add_generation_prompt": True} for chat in chats]
    rendered = [gesso.run("template", stdin=json.dumps(each))["text"] for each in variables]
    same = sum(ours == theirs for ours, theirs in zip(rendered, prompts, strict=True))
    yield Finding("Template", f"{same} of {len(chats)} chats equal" if chats else "skipped: none", same == len(chats))


def prompt_for(tokenizer: Any, context: str = "") -> list[int]:
    question = context + QUESTION[0]["content"]
    if tokenizer.chat_template:
        chat = {"messages": [{"role": "user", "content": question}], "enable_thinking": False}
        return list(tokenizer.encode(render(tokenizer, chat), add_special_tokens=False))
    return list(tokenizer.encode(question))


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The worse half's, so that neither of a denoiser's two passes can hide behind the other."""
    by_row = (got - want).norm(dim=-1) / want.norm(dim=-1)
    return float(by_row.reshape(2, -1).median(-1).values.max())


def check_logits(gesso: Gesso, reference: Reference, tokenizer: Any, device: str) -> Iterator[Finding]:
    """The prompt is longer than the sliding window, where a fault gives a plausible but wrong answer."""
    window = getattr(reference.text_config, "sliding_window", None) or ROWS
    notes = " ".join(TEXTS) + "\n"
    prompt = prompt_for(tokenizer, notes * (1 + (min(window, LONGEST_WINDOW) + ROWS) // len(tokenizer.encode(notes))))
    width = getattr(reference.config, "canvas_length", 0)
    canvas = random.Random(0).choices(range(reference.text_config.vocab_size), k=width) or None
    want = reference.canvas_logits(prompt, canvas) if canvas else reference.last_logits(prompt, ROWS)
    what = "Denoising pass" if canvas else "Logits"

    error = relative_error(gesso.logits(prompt, canvas, device="cpu", precision="exact"), want)
    result = f"relative error {error:.1e} (bound {EXACT_BOUND:g}), after {len(prompt)} tokens"
    yield Finding(f"{what}, exact", result, error <= EXACT_BOUND)

    got = gesso.logits(prompt, canvas, device=device)
    error = relative_error(got, want)
    pairs = zip(want, got, strict=True)
    kl = statistics.median(
        float(torch.kl_div(q.double().log_softmax(-1), p.double().softmax(-1)).sum()) for p, q in pairs
    )
    result = f"relative error {error:.1e} (bound {FAST_BOUND:g}), KL {kl:.1e} (bound {FAST_KL_BOUND:g})"
    yield Finding(f"{what}, fast", result, error <= FAST_BOUND and kl <= FAST_KL_BOUND)


def check_reply(gesso: Gesso, reference: Reference, tokenizer: Any, suppressed: list[int]) -> Finding:
    """One pass over the whole reply shows whether transformers would have chosen each of its tokens."""
    prompt = prompt_for(tokenizer)
    flags = ["--temperature", 0, "--repetition-penalty", 0, "--max-tokens", REPLY_TOKENS, "--precision", "exact"]
    reply = gesso.run("generate", "--prompt-ids", json.dumps(prompt), *flags)
    chosen = reply["tokens"] + ([] if reply["stop_id"] is None else [reply["stop_id"]])
    logits = reference.last_logits(prompt + chosen[:-1], len(chosen))
    logits[:, [token for token in suppressed if token < logits.shape[1]]] = -torch.inf
    same = int((logits.amax(-1) - logits[range(len(chosen)), chosen] <= TIE).sum())
    text = json.dumps(reply["text"][:40], ensure_ascii=False).replace("|", "\\|")
    return Finding("Greedy reply", f"{same} of {len(chosen)} tokens equal: {text}", same == len(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, a Hub id, or part of a downloaded model's name")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", default="auto", help="for the default precision; exact runs on the CPU")
    parser.add_argument("--reference", help="the checkpoint that transformers reads; default: the same")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()

    gesso = Gesso(options.build, locate(options.build, options.model))
    device = gesso.run("fit", "--device", options.device)["device"]
    folder = locate(options.build, options.reference) if options.reference else gesso.model
    reference, tokenizer = Reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    version = output_of([options.build / "gesso", "--version"]).strip()
    print(f"{options.model} ({reference.config.model_type}): {version} on {device}, {platform.machine()}")
    print(f"against transformers {transformers.__version__} in float32\n\n| Check | Result | |\n|---|---|---|")

    def findings() -> Iterator[Finding]:
        yield from check_text(gesso, tokenizer)
        yield from check_logits(gesso, reference, tokenizer, device.split()[0])
        if reference.config.model_type != "diffusion_gemma":
            defaults = folder / "generation_config.json"
            suppressed = json.loads(defaults.read_text()).get("suppress_tokens") if defaults.exists() else None
            yield check_reply(gesso, reference, tokenizer, suppressed or [])

    failures = 0
    for finding in findings():
        failures += not finding.passed
        print(f"| {finding.check} | {finding.result} | {'ok' if finding.passed else 'FAILED'} |", flush=True)
    print(f"\nThe reference's peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    sys.exit(bool(failures))


if __name__ == "__main__":
    try:
        main()
    except UnreadableError as error:
        sys.exit(f"cannot compare: {error}")

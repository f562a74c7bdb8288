"""gesso train, as a user runs it."""

import json
import math
import re
import shutil
import signal

import numpy as np
import pytest

from support.gradients import adapter_values
from support.serving import MODELS, Server, eventually, user
from support.training import ANSWER, LESSON, PREFERENCE, QUESTION, SMOLLM2, metrics_of, write_data

GEMMA, DIFFUSION = MODELS / "tiny-gemma4", MODELS / "tiny-diffusion"


@pytest.fixture
def train(gesso, tmp_path):
    """train(rows, *flags) gives the adapter's folder; train.fails(...) gives the error."""

    def arguments(rows, flags, model, valid, name):
        data = write_data(tmp_path / "data", rows, valid)
        return "train", model, "--data", data, "--adapter-path", tmp_path / name, "--overwrite", *flags

    def run(rows, *flags, model=GEMMA, valid=None, name="adapter"):
        run.result = gesso.run(*arguments(rows, flags, model, valid, name), timeout=600)
        return tmp_path / name

    def fails(rows, *flags, model=GEMMA, valid=None, status=1):
        message = gesso.run(*arguments(rows, flags, model, valid, "failed"), status=status).err
        assert not (tmp_path / "failed" / "adapters.safetensors").exists()
        return message

    run.fails = fails
    return run


def first_loss(train, row, *flags, **where):
    return metrics_of(train([row], "--iters", 1, "--precision", "exact", *flags, **where), "train")[0]["loss"]


def check_served(model, adapter):
    with Server(model, "--adapter", adapter) as server:
        taught, old = (server.chat(QUESTION, temperature=0, seed=1, **fields) for fields in ({}, {"adapter": "none"}))
    assert taught["choices"][0]["message"]["content"] == ANSWER
    assert "Paris" in old["choices"][0]["message"]["content"]


@pytest.mark.parametrize("model", ["tiny-diffusion", "tiny-diffusion-4bit", "tiny-gemma4"])
def test_a_new_reply_is_learned(train, model):
    flags = ["--iters", 100 if "gemma4" in model else 40, "--learning-rate", 1e-3, "--scale", 8]
    check_served(model, train([LESSON], *flags, model=MODELS / model))


@pytest.mark.slow
def test_smollm2_learns_a_reply_and_mlx_lm_agrees(gesso, train, hub_model):
    mlx_lm = pytest.importorskip("mlx_lm")
    folder = hub_model(SMOLLM2)
    adapter = train([LESSON], "--iters", 20, "--learning-rate", 2e-3, model=folder)
    check_served(folder, adapter)
    model, tokenizer = mlx_lm.load(str(folder), adapter_path=str(adapter))
    prompt = tokenizer.apply_chat_template(user(QUESTION), add_generation_prompt=True)
    assert mlx_lm.generate(model, tokenizer, prompt, max_tokens=12) == ANSWER


@pytest.mark.parametrize("method", ["dpo", "orpo"])
def test_a_preference_is_learned(train, method):
    flags = ["--method", method, "--iters", 30, "--learning-rate", 1e-3, "--scale", 8, "--steps-per-report", 1]
    adapter = train([PREFERENCE], *flags, valid=[PREFERENCE])
    first, (last,) = metrics_of(adapter, "train")[0], metrics_of(adapter, "val")
    assert (first["accuracy"], last["accuracy"]) == (0, 1) and last["margin"] > 0
    assert method == "orpo" or first["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_the_files_and_the_metrics(train):
    valid = [LESSON, {"text": "Hello"}, {"text": "Hi"}, {"messages": user("No reply")}]
    adapter = train(
        *([LESSON], "--iters", 5, "--steps-per-report", 2, "--steps-per-eval", 3, "--val-max-examples", 2),
        *("--save-checkpoints", "--num-layers", 2, "--target-modules", "v_proj,mlp.up_proj", "--rank", 4, "--rs-lora"),
        *("--learning-rate", 0, "--json"),
        valid=valid,
    )
    meta, *lines = metrics_of(adapter)
    assert meta | {"t": 0} == {"type": "meta", "t": 0, "method": "sft", "model": str(GEMMA), "iters": 5} | {
        "learning_rate": 0,
        "max_seq_length": 512,
        "batch_size": 1,
        "rank": 4,
        "scale": 1,
        "adapter_path": str(adapter),
    }
    steps = [("train", 2, 0.4), ("val", 3, 0.6), ("train", 4, 0.8), ("train", 5, 1), ("val", 5, 1)]
    assert [(line["kind"], line["step"], line["progress"]) for line in lines] == steps
    assert (lines[1]["val_rows_used"], lines[1]["val_rows_skipped"], lines[1]["loss"]) == (2, 1, lines[4]["loss"])
    assert train.result.json["val_loss"] == pytest.approx(lines[4]["loss"]) and train.result.json["steps"] == 5

    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["num_layers"] == 2
    assert config["lora_parameters"] == {
        "rank": 4,
        "scale": 0.5,
        "dropout": 0,
        "keys": ["self_attn.v_proj", "mlp.up_proj"],
    }
    values = adapter_values(adapter)
    modules = ["4.self_attn.v_proj", "4.mlp.up_proj", "5.mlp.up_proj"]  # the last layer has no v_proj
    assert set(values) == {f"language_model.model.layers.{name}.lora_{half}" for name in modules for half in "ab"}
    a = np.concatenate([t for name, t in values.items() if name.endswith("_a")]) * math.sqrt(128)
    assert abs(a).max() <= 1 and a.std() == pytest.approx(3**-0.5, rel=0.05)
    assert not any(t.any() for name, t in values.items() if name.endswith("_b"))
    assert sorted(path.name for path in (adapter / "checkpoints").iterdir()) == ["step-00003", "step-00005"]


def test_ranks_by_bits_keep_one_scale(gesso, train):
    """The checkpoint's attention is 8-bit, so those modules get twice the rank, and with rs_lora a smaller scale."""
    model, flags = MODELS / "tiny-diffusion-4bit", ["--rank-scaling", "by_bits", "--rank", 3, "--rs-lora"]
    adapter = train([LESSON], *flags, "--iters", 3, "--learning-rate", 1e-3, model=model, valid=[LESSON])
    assert {t.shape[1] for name, t in adapter_values(adapter).items() if name.endswith("q_proj.lora_a")} == {6}
    again = train(
        [LESSON], *flags, "--iters", 1, "--learning-rate", 0, "--warm-start-adapter", adapter, model=model, name="again"
    )
    assert metrics_of(again, "val")[0]["loss"] == pytest.approx(metrics_of(adapter, "val")[0]["loss"], rel=0.02)


@pytest.mark.parametrize("model", [GEMMA, DIFFUSION])
def test_the_seed_decides_the_adapter_and_the_threads_do_not(train, model):
    rows = [{"prompt": f"What is {n} plus 2?", "completion": "Many." * n} for n in range(1, 6)]

    def weights(*flags):
        adapter = train(rows, "--iters", 3, "--batch-size", 2, "--lora-dropout", 0.1, *flags, model=model)
        return (adapter / "adapters.safetensors").read_bytes()

    assert weights("--threads", 1) == weights("--threads", 3) != weights("--seed", 1)


def test_the_memory_budget_changes_no_bit(train):
    """With no room to spare, everything is computed again in the backward pass."""
    needs = re.findall(r"([\d.e-]+) GB", train.fails([LESSON], "--device", "cpu", "--memory-budget", 1))
    least = (float(needs[0]) + float(needs[1])) * 1.003e3
    budgets = [f"{megabytes:.2f}MB" for megabytes in (least, least + 0.3, 1000)]
    made = {
        (train([LESSON], "--iters", 3, "--device", "cpu", "--memory-budget", b) / "adapters.safetensors").read_bytes()
        for b in budgets
    }
    assert len(made) == 1


def test_each_epoch_takes_every_row_once_in_a_new_order(train):
    rows = [{"text": word} for word in ["one", "two", "three", "four", "five", "six"]]
    adapter = train(rows, "--iters", 12, "--learning-rate", 0, "--steps-per-report", 1)
    losses = [line["loss"] for line in metrics_of(adapter, "train")]
    assert sorted(losses[:6]) == sorted(losses[6:]) and losses[:6] != losses[6:] and len(set(losses)) == 6


def test_the_kinds_of_row_supervise_what_they_should(gesso, train, tmp_path):
    """Against the log-probabilities that the server gives for the same tokens."""
    base = shutil.copytree(GEMMA, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    turn = f"<bos><|turn>user\n{QUESTION}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    answered = [*user(QUESTION), {"role": "assistant", "content": ANSWER}]
    cases = [
        (GEMMA, LESSON, turn, ANSWER + "<turn|>\n"),
        (GEMMA, {"messages": [*answered, *user("Thanks")]}, turn, ANSWER + "<turn|>\n"),
        (GEMMA, {"text": "<bos>" + ANSWER}, "<bos>", ANSWER + "<eos>"),
        (base, {"prompt": "<bos>Hello\n", "completion": ANSWER}, "<bos>Hello\n", ANSWER + "<eos>"),
    ]
    with Server("tiny-gemma4", "--precision", "exact") as server:

        def total(text):
            body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}
            logprobs = server.post("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]
            return np.array([-sum(logprobs[1:]), len(logprobs)])

        for model, row, prompt, reply in cases:
            loss, count = total(prompt + reply) - total(prompt)
            assert first_loss(train, row, model=model) == pytest.approx(loss / count, rel=1e-4), row
    assert "train.jsonl:1: the model has no chat template" in train.fails([{"messages": answered * 2}], model=base)


TEMPLATES = {
    "its own, whose prompt ends in a thought that past turns lack": None,
    "one whose turns share a sequence": "<bos>{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}",
    "one that moves the system text to the last turn": "<bos>{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "<|turn>{% if loop.last %}{{ messages[0].content }}\n{% endif %}{{ m.content }}<channel|>"
    "{% else %}{{ m.content }}<turn|>\n{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_turn_is_learned_after_the_prompt_that_is_served(gesso, train, tmp_path, template):
    model = shutil.copytree(GEMMA, tmp_path / "model")
    if TEMPLATES[template]:
        (model / "chat_template.jinja").write_text(TEMPLATES[template])
    messages = [{"role": "system", "content": "Be brief."}]
    for question, answer in [(QUESTION, ANSWER), ("Why?", "I cannot say."), ("What is 3 plus 2?", "It is 5.")]:
        messages += [*user(question), {"role": "assistant", "content": answer}]
    with Server("tiny-gemma4", "--precision", "exact") as server:

        def logprobs(text):
            body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}
            return server.post("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]

        def of_turn(i):
            prompt = gesso.run(
                "template", model, stdin=json.dumps({"messages": messages[:i], "add_generation_prompt": True})
            ).out
            return logprobs(prompt + messages[i]["content"] + "<turn|>\n")[len(logprobs(prompt)) :]

        first, second, third = map(of_turn, (2, 4, 6))
    row = {"messages": messages}
    assert first_loss(train, row, model=model) == pytest.approx(-np.mean(first + second + third), rel=1e-4)
    messages[4]["weight"] = 0
    assert first_loss(train, row, model=model) == pytest.approx(-np.mean(first + third), rel=1e-4)


def test_a_default_run_sees_all_of_the_data(gesso, train, tmp_path):
    rows = [{"text": f"{n}"} for n in range(130)]
    assert (
        metrics_of(
            train([*rows, {"text": ""}, LESSON | {"prompt": ""}, LESSON | {"completion": ""}], "--num-layers", 1)
        )[-1]["step"]
        == 130
    )
    assert "130 rows (0 cut, 3 more skipped), on " in train.result.err and ": 130 steps, 1 epoch\n" in train.result.err
    assert re.search(r"130 steps will take about \d+ s", train.result.err)
    assert metrics_of(train(rows[:10], "--epochs", 2.1, "--batch-size", 4))[-1]["step"] == 6
    assert metrics_of(train(rows[:10], "--epochs", 0.1))[-1]["step"] == 1
    train(rows, "--iters", 2, "--batch-size", 3)
    assert "2 steps, which see only 6 of them" in train.result.err
    assert "epochs must be left out" in train.fails(rows, "--epochs", 1, "--iters", 1, status=2)


def test_every_block_of_a_long_reply_is_learned(train):
    def loss(ending, seed):
        row = {"prompt": "Go on.", "completion": "The sky is blue. " * 60 + ending}
        return first_loss(train, row, "--seed", seed, "--num-layers", 1, "--precision", "fast", model=DIFFUSION)

    assert all(loss("Paris", seed) != loss("Rome", seed) for seed in range(3))


def test_a_plain_text_is_learned_whole(gesso, tmp_path):
    """Against perplexity, which cuts the same rows, each after a BOS."""
    path = tmp_path / "book.txt"
    path.write_text("The capital of France is Paris.\n" * 9)
    tokens = len(gesso.run("tokenize", GEMMA, "--json", stdin=path.read_text()).json["ids"])
    flags = ["--max-seq-length", 16, "--epochs", 1, "--learning-rate", 0, "--steps-per-report", 1]
    result = gesso.run("train", GEMMA, "--data", path, "--adapter-path", tmp_path / "a", "--precision", "exact", *flags)
    losses = [line["loss"] for line in metrics_of(tmp_path / "a", "train")]
    assert len(losses) == math.ceil(tokens / 15) and "(0 cut, 0 more skipped)" in result.err
    flags = ["--sequence-length", 16, "--precision", "exact", "--json"]
    scored = gesso.run("perplexity", GEMMA, "--data-path", path, *flags).json
    last = sum(losses) - scored["mean_loss"] * scored["rows"]  # the row with the remainder, which perplexity drops
    assert scored["rows"] == len(losses) - 1 and min(abs(loss - last) for loss in losses) < 1e-3


def test_long_rows(train):
    long = " ".join(["The sky is blue."] * 30)
    train([{"text": long}, {"prompt": long, "completion": "Yes."}, LESSON], "--iters", 1, "--max-seq-length", 40)
    assert "1 rows were shortened to 40 tokens, and 1 with no reply within that were skipped" in train.result.err
    assert "has a reply within its first 5 tokens" in train.fails([LESSON], "--max-seq-length", 5)

    def pair_loss(opening):
        return first_loss(train, PREFERENCE | {"prompt": opening + long}, "--method", "orpo", "--max-seq-length", 40)

    assert pair_loss("Lost words. ") == pair_loss("Others that are lost. ")


def test_data_as_people_save_it(gesso, train, tmp_path):
    rows = [LESSON, {"text": "Grüße"}]
    clean = train(rows, "--iters", 2)
    (tmp_path / "saved").mkdir()
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "saved" / "Train.JSONL").write_bytes(text.encode("utf-16"))
    gesso.run("train", GEMMA, "--data", tmp_path / "saved", "--adapter-path", tmp_path / "other", "--iters", 2)
    assert (tmp_path / "other" / "adapters.safetensors").read_bytes() == (clean / "adapters.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"body": "?"}, 'no known shape has the columns "body"'),
        ({"prompt": "?"}, 'no known shape has the columns "prompt"'),
        ({"text": 5}, '"text" must be a string'),
        ({"messages": []}, '"messages" must be a list'),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [*user("Q"), {"role": "asistant", "content": "A"}]}, "messages[1]: the role must be"),
        (
            {"prompt": "Q", "completion": [{"role": "assistant", "text": "A"}]},
            'completion[0]: a message needs "content"',
        ),
        ({"prompt": "Q", "completion": user("Q")}, '"completion" must start with an assistant'),
        (PREFERENCE, "a preference row cannot stand among prompt-completion rows"),
        (
            {"prompt": user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "completion": "A"},
            "training takes no",
        ),
    ],
)
def test_a_bad_row_is_named_before_training(train, tmp_path, row, words):
    assert f"train.jsonl:2: {words}" in train.fails([LESSON, row])
    assert f"valid.jsonl:1: {words}" in train.fails([LESSON], valid=[row])
    assert not (tmp_path / "failed").exists()


def test_replies_that_repeat_the_prompt_are_the_same_pair(train):
    asked = user(PREFERENCE["prompt"])
    whole = {side: [*asked, {"role": "assistant", "content": PREFERENCE[side]}] for side in ("chosen", "rejected")}
    rows = [PREFERENCE, PREFERENCE | whole, {"prompt": asked} | whole, whole]
    assert len({first_loss(train, row, "--method", "orpo", "--sft-scope", "response") for row in rows}) == 1


def test_two_runs_do_not_mix_their_checkpoints(gesso, train, tmp_path):
    folder = train([LESSON], "--iters", 1, "--save-checkpoints")
    again = ["train", GEMMA, "--data", tmp_path / "data", "--adapter-path", folder, "--save-checkpoints"]
    assert "would mix two runs" in gesso.fails(*again)


def test_refusals(gesso, train, tmp_path):
    assert "a diffusion model takes sft" in train.fails([PREFERENCE], "--method", "dpo", model=DIFFUSION)
    assert "must be dpo or orpo" in train.fails([PREFERENCE])
    assert "orpo needs rows with" in train.fails([LESSON], "--method", "orpo")
    assert "has no rows" in train.fails([])
    assert "experts and routers are not trained" in train.fails([LESSON], "--target-modules", "router.proj")
    assert "--rank takes a whole number from 1 to 512" in train.fails([LESSON], "--rank", 513, status=2)
    assert "lower max_seq_length" in train.fails([LESSON], "--memory-budget", "1M")
    assert "is not finite" in train.fails([LESSON], "--learning-rate", 1e30, "--scale", 1e30)
    assert "has no train.jsonl" in gesso.fails("train", GEMMA, "--data", GEMMA)
    wide = train([LESSON], "--iters", 1, "--rank", 9)
    assert "has rank 9, more than this run's 8" in train.fails([LESSON], "--warm-start-adapter", wide)
    assert "leave out" in train.fails([LESSON], "--warm-start-adapter", wide, "--rank", 9, "--num-layers", 1)
    (tmp_path / "failed" / "adapter_model.safetensors").touch()
    assert "holds a PEFT adapter" in train.fails([LESSON])


def test_ctrl_c_saves_what_was_learned(gesso, train, tmp_path):
    data, stopped = write_data(tmp_path / "data", [LESSON]), tmp_path / "stopped"
    flags = ["--steps-per-report", 1, "--json"]
    process = gesso.start("train", GEMMA, "--data", data, "--adapter-path", stopped, "--iters", 10**6, *flags)
    eventually(lambda: (stopped / "metrics.jsonl").exists() and '"step":2,' in (stopped / "metrics.jsonl").read_text())
    process.send_signal(signal.SIGINT)
    steps = json.loads(process.communicate(timeout=60)[0])["steps"]
    assert process.returncode == -signal.SIGINT and metrics_of(stopped)[-1]["step"] == steps
    whole = train([LESSON], "--iters", steps)
    assert (stopped / "adapters.safetensors").read_bytes() == (whole / "adapters.safetensors").read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_the_adapter_is_saved_when_the_output_has_gone(gesso, tmp_path, number):
    data, folder = write_data(tmp_path / "data", [LESSON]), tmp_path / "adapter"
    process = gesso.start("train", GEMMA, "--data", data, "--adapter-path", folder, "--iters", 10**6)
    eventually(lambda: (folder / "metrics.jsonl").exists() and '"step":10,' in (folder / "metrics.jsonl").read_text())
    process.stderr.close()
    process.send_signal(number)
    assert process.wait(timeout=60) == -number and adapter_values(folder)

"""Verdict and Laya against their packages, on small random checkpoints that those write; JevK5 against transformers."""

import json
import math

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")
transformers = pytest.importorskip("transformers")

from safetensors.torch import save_file  # noqa: E402

from support.families import build  # noqa: E402

pytestmark = pytest.mark.reference

EXACT = ["--precision", "exact"]
STATES = ["I was charged twice.\nPlease hurry! ", {"ticket": "Größe", "items": [1, 2.5, None]}]
QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "The ticket is urgent"},
    "angry": {"type": "noul", "instructions": "Angry?", "criteria": {"true": "shouts"}},
    "team": {
        "type": "choice",
        "instructions": "Which",
        "criteria": {"billing": "money", "tech": None, "ship": ""},
    },
    "mood": {"type": "score", "instructions": "How upset", "criteria": ["calm", "annoyed", "furious", "gone"]},
    "bare": {"type": "choice", "instructions": "", "criteria": {"a": None, "b": None}},
}
ENCODER = dict(hidden_size=128, intermediate_size=96, num_attention_heads=4, num_hidden_layers=2, local_attention=32)
ENCODER |= dict(pad_token_id=0, bos_token_id=1, cls_token_id=1, eos_token_id=2, sep_token_id=2)


def choices(count):
    return {"type": "choice", "instructions": "Pick", "criteria": {f"{i * 7 % 53}": None for i in range(count)}}


def byte_tokenizer(*more):
    specials = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", *more]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def randomize(model):
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        tensor.data = torch.randn_like(tensor) * 0.1 + (tensor.ndim == 1 and name.endswith("weight"))
    return model.eval()


@pytest.fixture(params=["exact", "gpu"])
def computing(request):
    """The flags, and how far a probability may be from the reference's. A GPU's activations keep 8 bits."""
    if request.param == "exact":
        return EXACT, 1e-4
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return ["--device", "cuda"], 0.02


def decide(gesso, folder, state, questions, flags=EXACT):
    """Each question's probabilities, with yes before no, and the tokens billed."""
    body = json.dumps({"state": state, "questions": questions})
    reply = gesso.run("decide", folder, *flags, stdin=body).json
    return {
        name: [answer["noul"], 1 - answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
        for name, answer in reply["answers"].items()
    }, reply["usage"]["input_tokens"]


def check_refusals(gesso, folder):
    body = {"state": "a", "questions": QUESTIONS}
    picture = "data:image/png;base64,AAAA"
    for field, value in {"images": [picture], "steps": 2, "samples": 2, "think": 8, "sequential": True}.items():
        assert f"does not support {field}" in gesso.fails("decide", folder, stdin=json.dumps(body | {field: value}))
    long = json.dumps(body | {"state": "long " * 300})
    assert "tokens" in gesso.fails("decide", folder, "--context", 1024, stdin=long)
    assert decide(gesso, folder, "a", {"only": choices(1)}) == ({"only": [1]}, 0)


def verdict_prompt(question, state):
    asked, criteria = question["instructions"], question.get("criteria")
    text = f"Question: {asked}\n\nContext:\n{state}" if asked else state
    if question["type"] == "noul":
        labels, text = [f"true: {asked}", f"false: not {asked}"], f"Context:\n{state}\n\nEvaluate proposition: {asked}"
    elif question["type"] == "choice":
        labels = [f"It is {description or name}" for name, description in criteria.items()]
    else:
        labels = [f"{description} (Value: {i}.0)" for i, description in enumerate(criteria)]
    return "".join(f"<<LABEL>>{label}" for label in [*labels, "insufficient evidence"]) + f"<<SEP>>{text}"


@pytest.mark.slow
def test_verdict(gesso, tmp_path, monkeypatch, computing):
    flags, tolerance = computing
    # gliclass imports transformers' DeBERTa, which uses a decorator that torch no longer has.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    gliclass = pytest.importorskip("gliclass", reason="needs tests/requirements-slow.txt")
    tokenizer = byte_tokenizer("<<LABEL>>", "<<SEP>>")
    encoder = transformers.ModernBertConfig(vocab_size=tokenizer.get_vocab_size(), **ENCODER)
    config = gliclass.GLiClassModelConfig(
        encoder, "none", class_token_index=4, text_token_index=5, hidden_size=48, prompt_first=True
    )
    model = randomize(gliclass.GLiClassModel(config))
    model.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "calibrator.json").write_text(json.dumps({"temperature": 1.7, "per_k": {"3": 0.6}}))

    questions = QUESTIONS | {"many": choices(24)}
    for state in STATES:
        got, billed = decide(gesso, tmp_path, state, questions, flags)
        text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
        for name, question in questions.items():
            ids = torch.tensor([tokenizer.encode(verdict_prompt(question, text)).ids])
            count, billed = len(got[name]) + 1, billed - ids.numel()
            logits = model(ids, attention_mask=torch.ones_like(ids), max_num_classes=25).logits[0, :count]
            want = (logits / (0.6 if count == 3 else 1.7)).softmax(0)[:-1]
            assert got[name] == pytest.approx((want / want.sum()).tolist(), abs=tolerance), name
        assert billed == 0
    check_refusals(gesso, tmp_path)
    assert "at most 24" in gesso.fails(
        "decide", tmp_path, stdin=json.dumps({"state": "", "questions": {"q": choices(25)}})
    )


@pytest.mark.slow
def test_laya(gesso, tmp_path, computing):
    flags, tolerance = computing
    laya = pytest.importorskip("laya", reason="needs tests/requirements-slow.txt")
    from laya.common import build_model

    names = dict(pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **names)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    transformers.ModernBertConfig(vocab_size=len(tokenizer), **ENCODER).save_pretrained(tmp_path / "encoder")
    settings = {"encoder": "none", "head_layers": 2, "max_len": 400, "head_max_len": 128, "act_costs": {"ask": 1}}
    settings |= {"temperature": [0.8, 0.1, 1.3], "temperature_by_options": {"choice:3-5": 0.6, "choice:11+": 9}}
    (tmp_path / "rl_agent_config.json").write_text(json.dumps(settings))
    model = randomize(build_model(settings, str(tmp_path / "encoder"), pretrained=False))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    agent = laya.load(str(tmp_path), device="cpu")

    wordy = {"type": "choice", "instructions": "why " * 40, "criteria": {"x": "so " * 30, "y": {"z": [1]}}}
    crowded = wordy | {"criteria": dict.fromkeys("abcdef", "a long description of it")}
    questions = QUESTIONS | {"many": choices(40), "wordy": wordy, "crowded": crowded}
    del questions["bare"]  # the package needs instructions
    for state in STATES:
        (got, billed), want = decide(gesso, tmp_path, state, questions, flags), agent.system_one(state, questions)
        for name, answer in want["answers"].items():
            rounded = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else answer["probabilities"].values()
            assert got[name] == pytest.approx(list(rounded), abs=tolerance), name
        assert billed == want["usage"]["input_tokens"]
    check_refusals(gesso, tmp_path)
    assert gesso.run("tokenize", tmp_path, "--json", stdin="a").json["ids"] == tokenizer.encode("a")


def jevk5_options(question):
    criteria = question.get("criteria") or {}
    if question["type"] == "noul":
        return [f"{side}: {criteria.get(side) or f'The proposition is {side}.'}" for side in ("true", "false")]
    if question["type"] == "choice":
        return [f"{name}: {description or name}" for name, description in criteria.items()]
    return [f"{i}: {description}" for i, description in enumerate(criteria)]


def knockout(read, options):
    groups = [group.tolist() for group in torch.arange(len(options)).tensor_split(math.ceil(len(options) / 16))]
    within = torch.cat([read([options[i] for i in group]) for group in groups])
    if len(groups) == 1:
        return within
    sent = [i for group in groups for i in sorted(group, key=lambda i: -within[i])[: 16 // len(groups)]]
    others = sorted(set(range(len(options))) - set(sent), key=lambda i: -within[i])
    finalists = sorted([*sent, *others][:16])
    final = torch.zeros_like(within).index_put((torch.tensor(finalists),), read([options[i] for i in finalists]))
    weights = torch.cat([within[group] * final[group].sum() for group in groups])
    weights[finalists] = final[finalists] * weights[finalists].sum()
    return (weights.log() / 0.77).softmax(0)


def test_jevk5(gesso, tmp_path, computing):
    flags, tolerance = computing
    model, _, _ = build("qwen3_5")
    model.config.max_position_embeddings = 2048
    model.save_pretrained(tmp_path)
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", "<think>", "</think>")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "jevk5_config.json").write_text(json.dumps({"temperature": 1.5}))
    questions, lengths = QUESTIONS | {"many": choices(35)}, []

    @torch.no_grad()
    def read(question, options):
        lettered = [{"letter": chr(ord("A") + i), "description": option} for i, option in enumerate(options)]
        message = {"evidence": STATES[1], "criterion": question["instructions"], "options": lettered}
        prompt = (
            "<|im_start|>system\nApply the supplied criterion to the supplied evidence. Choose exactly one listed "
            "option. Respond with only its uppercase letter, with no explanation or reasoning.<|im_end|>\n"
            f"<|im_start|>user\n{json.dumps(message, ensure_ascii=False)}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        ids = tokenizer.encode(prompt, add_special_tokens=False).ids
        lengths.append(len(ids))
        letters = [tokenizer.token_to_id(option["letter"]) for option in lettered]
        return (model(torch.tensor([ids])).logits[0, -1, letters] / 1.5).softmax(0)

    got, billed = decide(gesso, tmp_path, STATES[1], questions, flags)
    for name, question in questions.items():
        want = knockout(lambda options, question=question: read(question, options), jevk5_options(question))
        assert got[name] == pytest.approx(want.tolist(), abs=tolerance), name
    assert billed == sum(lengths)
    check_refusals(gesso, tmp_path)

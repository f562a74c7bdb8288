"""gesso's tokenizer against the `tokenizers` library, on the same tokenizer.json."""

import itertools
import json
import random
import shutil
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from support.mixed_text import mixed_text, settled_characters

MEGABYTE = 1 << 20
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
SHORT_TEXTS = [" ", "a", " a", "a ", "  a  b", "\n\n", "<s>", "<s>a", "<s> a</s> ", "a<s><s>b", "▁a"]


def words(digits):
    split = pre.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


@cache
def trained(byte_level):
    """The text of a tokenizer.json. Its merges cross spaces too, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE(unk_token=None if byte_level else "<unk>", fuse_unk=True))
    text = mixed_text(200_000, seed=1)
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        text = text.replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=6000,
        special_tokens=SPECIALS,
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        limit_alphabet=500,
        show_progress=False,
    )
    tokenizer.train_from_iterator((text[i : i + 40] for i in range(0, len(text), 40)), trainer)
    description = json.loads(tokenizer.to_str())
    if not byte_level:
        model = description["model"]
        model["byte_fallback"] = True
        for byte in range(256):
            model["vocab"].setdefault(f"<0x{byte:02X}>", len(model["vocab"]))
    return json.dumps(description)


def make(byte_level=True, model=None, added=(), **stages):
    description = json.loads(trained(byte_level))
    description["model"].update(model or {})
    tokenizer = Tokenizer.from_str(json.dumps(description))
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.add_tokens(list(added))
    return tokenizer


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def assert_same_ids(gesso, folder, text, special=True):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    want = reference.encode(text, add_special_tokens=special).ids
    got = gesso.run("tokenize", folder, "--json", *([] if special else ["--no-special"]), stdin=text).json["ids"]
    if got != want:
        at = next((i for i, (a, b) in enumerate(zip(got, want, strict=False)) if a != b), min(len(got), len(want)))
        around = [[reference.id_to_token(i) for i in ids[max(at - 3, 0) : at + 5]] for ids in (got, want)]
        pytest.fail(f"at token {at}: got {around[0]!a}, want {around[1]!a}")
    return reference, want


def assert_same_both_ways(gesso, folder, text):
    reference, ids = assert_same_ids(gesso, folder, text)
    same = gesso.run("tokenize", folder, "--decode", stdin=json.dumps(ids)).out == reference.decode(ids, False)
    assert same  # not the texts themselves: pytest would take minutes to compare them


SPACE_TO_MARK = normalizers.Replace(" ", "▁")
STRIPPING_DECODER = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)
FAMILIES = {
    "gpt2": dict(pre_tokenizer=pre.ByteLevel(add_prefix_space=False), post_processor=processors.ByteLevel()),
    "smollm2": dict(pre_tokenizer=pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "qwen": dict(normalizer=normalizers.NFC(), pre_tokenizer=words(r"\p{N}")),
    "llama3": dict(
        model={"ignore_merges": True},
        pre_tokenizer=words(r"\p{N}{1,3}"),
        post_processor=processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
    ),
    "digits-then-words": dict(
        pre_tokenizer=pre.Sequence([pre.Split(Regex(r"\p{N}{1,3}"), "isolated"), words(r"\p{N}+")])
    ),
    "gemma": dict(
        byte_level=False,
        normalizer=SPACE_TO_MARK,
        pre_tokenizer=pre.Split(" ", "merged_with_previous"),
        post_processor=template("<s> $A"),
    ),
    "llama2-prepend": dict(
        byte_level=False,
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), SPACE_TO_MARK]),
        post_processor=template("<s> $A </s>"),
        decoder=STRIPPING_DECODER,
    ),
    "llama2-metaspace": dict(
        byte_level=False, pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False), decoder=STRIPPING_DECODER
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_pipelines_of_published_families(gesso, tmp_path, family):
    folder = save(make(**FAMILIES[family]), tmp_path)
    assert_same_both_ways(gesso, folder, mixed_text(MEGABYTE))
    for text in ["", *SHORT_TEXTS]:
        assert_same_both_ways(gesso, folder, text)
    assert_same_ids(gesso, folder, "No BOS here", special=False)


def lines_to_learn():
    text = mixed_text(100_000, seed=1)
    return [text[i : i + 40] for i in range(0, len(text), 40)]


@pytest.mark.parametrize("lowercase", [True, False])
def test_wordpiece(gesso, tmp_path, lowercase):
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=40))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.decoder = decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(vocab_size=3000, special_tokens=SPECIALS, show_progress=False)
    tokenizer.train_from_iterator(lines_to_learn(), trainer)
    for text in [mixed_text(MEGABYTE // 4), "", "a\u166da a\u1734a a\u1885a a\u1886a", *SHORT_TEXTS]:
        assert_same_both_ways(gesso, save(tokenizer, tmp_path), text)


def test_unigram(gesso, tmp_path):
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKD(), normalizers.StripAccents()])
    tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(vocab_size=4000, special_tokens=SPECIALS, unk_token="<unk>", show_progress=False)
    tokenizer.train_from_iterator(lines_to_learn(), trainer)
    for text in [mixed_text(MEGABYTE // 4), "", *SHORT_TEXTS]:
        assert_same_both_ways(gesso, save(tokenizer, tmp_path), text)


def test_tiny_gemma(gesso, models_dir):
    assert_same_both_ways(gesso, models_dir / "tiny-gemma4", mixed_text(MEGABYTE))


@pytest.mark.parametrize(
    "repo",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "Qwen/Qwen3-0.6B", "FacebookAI/xlm-roberta-base"],
)
def test_published_tokenizers(gesso, online_gesso, repo):
    online_gesso.run("tokenize", repo, status=None, timeout=600).skip_if_hub_is_unavailable()
    stored = online_gesso.program.parent / "hub-cache" / f"models--{repo.replace('/', '--')}"
    assert_same_both_ways(gesso, stored / "snapshots" / (stored / "refs" / "main").read_text(), mixed_text(MEGABYTE))


def then_bytes(step):
    return dict(pre_tokenizer=pre.Sequence([step, pre.ByteLevel(add_prefix_space=False, use_regex=False)]))


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
STEPS = {
    **{
        f"split-{behavior}-{invert}": then_bytes(pre.Split(Regex(r"[\s=]"), behavior, invert))
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    "split-literal": then_bytes(pre.Split("  ", "merged_with_next")),
    "split-empty-matches": then_bytes(pre.Split(Regex(r"[a-m]*"), "isolated")),
    "split-lookahead": then_bytes(pre.Split(Regex(r"(?=\p{Lu})|$"), "isolated")),
    "digit-runs": then_bytes(pre.Digits(False)),
    "punctuation": then_bytes(pre.Punctuation("contiguous")),
    "prefix-space": dict(pre_tokenizer=pre.ByteLevel(add_prefix_space=True)),
    "metaspace-always": dict(byte_level=False, pre_tokenizer=pre.Metaspace()),
    "metaspace-never": dict(byte_level=False, pre_tokenizer=pre.Metaspace(prepend_scheme="never")),
    "replace-regex": dict(normalizer=normalizers.Replace(Regex(" {2,}"), " ")),
    "strip": dict(normalizer=normalizers.Strip()),
    "strip-right": dict(normalizer=normalizers.Strip(left=False)),
    "unknown-fused": dict(byte_level=False, model={"byte_fallback": False}),
    "unknown-apart": dict(byte_level=False, model={"byte_fallback": False, "fuse_unk": False}),
    "unknown-dropped": dict(byte_level=False, model={"byte_fallback": False, "unk_token": None}),
    "whole-words-only": dict(model={"ignore_merges": True, "merges": []}, pre_tokenizer=words(r"\p{N}")),
    "added-tokens": dict(
        normalizer=normalizers.Lowercase(),
        added=[
            AddedToken("<mask>", lstrip=True, normalized=False),
            AddedToken("<turn|>", rstrip=True, normalized=False),
            AddedToken("size", single_word=True, normalized=False),
            AddedToken("<|im_", normalized=False),
            AddedToken("\n\n\n", normalized=False),
            AddedToken("Gesso_", normalized=True),
            AddedToken("灯", lstrip=True, rstrip=True),
        ],
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_each_step(gesso, tmp_path, step):
    assert_same_ids(gesso, save(make(**STEPS[step]), tmp_path), "<s>".join([mixed_text(60_000), *SHORT_TEXTS]))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"])
def test_normalizers_on_every_character(gesso, tmp_path, form):
    folder = save(make(model={"merges": []}, normalizer=getattr(normalizers, form)()), tmp_path)
    characters = "".join(c for c in settled_characters() if c < "\u3400" or "\uac00" <= c < "\U00020000")
    decomposed = normalizers.NFD().normalize_str(characters)
    assert_same_ids(gesso, folder, characters + decomposed + mixed_text(60_000) + "a" + "\u0301\u0316" * 500)


def test_metaspace_decoder(gesso, tmp_path):
    tokenizer = make(byte_level=False, pre_tokenizer=pre.Metaspace(), decoder=decoders.Metaspace())
    assert_same_both_ways(gesso, save(tokenizer, tmp_path), "const char *text,  size_t length")


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_long_runs(gesso, tmp_path, family):
    runs = [unit * 20_000 for unit in (" ", "\n", "a", "= ", " \n", "é", "0")]
    assert_same_ids(gesso, save(make(**FAMILIES[family]), tmp_path), "x".join(runs))


@pytest.mark.parametrize("seed", range(4))
def test_merges_in_any_order(gesso, tmp_path, seed):
    """In files converted from SentencePiece, a merge can outrank those that make its parts."""
    rng = random.Random(seed)
    tokens = ["".join(letters) for length in range(1, 8) for letters in itertools.product("ab", repeat=length)]
    merges = [(token[:i], token[i:]) for token in tokens for i in range(1, len(token)) if rng.random() < 0.7]
    merges = sorted({*merges, *itertools.product("ab", repeat=2)})
    rng.shuffle(merges)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate([*tokens, " "])}, merges))
    tokenizer.decoder = decoders.Fuse()
    runs = ["".join(rng.choices(rng.choice(["ab", "aaaaaaab"]), k=length)) for length in [*range(100), 50_000]]
    assert_same_ids(gesso, save(tokenizer, tmp_path), " ".join([*runs, "a" * 999, "ab" * 999]))


def test_bytes_that_form_no_character_decode_as_python_does(gesso, models_dir):
    folder = models_dir / "tiny-gemma4"
    first = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<0x00>")
    data = "🎨".encode() + b"\xf0\x9f\x8ea\xff\xed\xa0\x80\xc0\xaf\xe4\xb8"
    ids = json.dumps([first + byte for byte in data])
    assert gesso.run("tokenize", folder, "--decode", "--json", stdin=ids).json["text"] == data.decode(errors="replace")


def old_merges(description):
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    del description["model"]["type"]
    return json.dumps(description).encode()


@pytest.mark.parametrize(
    "write",
    [
        old_merges,
        lambda d: json.dumps(d, sort_keys=True).encode(),
        lambda d: json.dumps(d, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda d: json.dumps(d, ensure_ascii=False).encode("utf-16"),
        lambda d: json.dumps(d | {"padding": {"length": 10**30}}).encode(),
    ],
    ids=["merges-as-strings", "merges-before-vocab", "bom-and-crlf", "utf-16", "huge-number"],
)
def test_other_ways_to_save_the_file(gesso, tmp_path, write):
    tokenizer, text = make(**FAMILIES["gpt2"]), mixed_text(60_000)
    (tmp_path / "tokenizer.json").write_bytes(write(json.loads(tokenizer.to_str())))
    assert gesso.run("tokenize", tmp_path, stdin=text).json == tokenizer.encode(text).ids


def split_on(expression):
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("member", "value", "words"),
    [
        ("model.type", "WordLevel", "model WordLevel is not supported"),
        ("model.type", "Unigram", "pairs of a token and its score"),
        ("model.type", "WordPiece", "unk_token"),
        ("model", {"unk_id": 1, "vocab": [["a", -1.5]]}, "unk_id"),
        ("model", {"unk_id": 0, "vocab": [["a", -1.5], ["b"]]}, "pairs of a token and its score"),
        ("model", {"unk_id": 0, "vocab": [[-1.5, "a"]]}, "pairs of a token and its score"),
        ("model", {"unk_id": 0, "vocab": [["a", 0]], "byte_fallback": True}, "byte_fallback"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.merges", [["a", "no such token"]], 'merge 1, of "a" and "no such token"'),
        ("model.merges", [["a"]], "a merge must be a pair"),
        ("model.merges", [["a", "b", "c"]], "a merge must be a pair"),
        ("model.merges", [["", ""]], "merge 1"),
        ("model.merges", [[["a"]]], "a merge must be a pair"),
        ("model.vocab", {"a": -1}, "id must be a whole number"),
        ("model.vocab", {"a": 2**40}, "id must be a whole number"),
        ("model.vocab", {"a": {}}, "id must be a whole number"),
        ("model", None, "no BPE model"),
        ("normalizer", {"type": "Nmt"}, "normalizer Nmt is not supported"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "QAAAAAAA"}, "is damaged"),
        ("normalizer", {"type": "Replace", "pattern": {"String": ""}, "content": "x"}, "needs a String or a Regex"),
        ("normalizer", json.loads("[" * 50 + "]" * 50), "nested too deeply"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [{"type": "UnicodeScripts"}]}, "UnicodeScripts"),
        ("pre_tokenizer", split_on("(a"), "cannot compile the pattern"),
        ("pre_tokenizer", split_on(r"[\p{L}&&[^a]]"), "&&"),
        ("post_processor", {"type": "BertProcessing"}, '"cls" has an invalid id'),
        ("post_processor", {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "x"}}]}, "piece 1"),
        ("decoder", {"type": "CTC"}, "decoder CTC is not supported"),
        ("decoder", {"type": "Strip", "content": " ", "start": 0, "stop": 1}, "decoder Strip"),
        ("added_tokens", [{"content": "<new>"}], "<new> has no valid id"),
    ],
)
def test_what_cannot_be_read_is_named(gesso, tmp_path, member, value, words):
    description = json.loads(trained(True))
    parent, _, key = member.rpartition(".")
    (description[parent] if parent else description)[key] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    error = gesso.fails("tokenize", tmp_path)
    assert "tokenizer.json" in error and words in error


def test_a_cut_file_names_its_last_line(gesso, tmp_path, models_dir):
    assert "tokenizer.json" in gesso.fails("tokenize", tmp_path)
    whole = (models_dir / "tiny-gemma4" / "tokenizer.json").read_bytes()
    for length in [0, 1, 100, len(whole) // 3, len(whole) - 5]:
        (tmp_path / "tokenizer.json").write_bytes(whole[:length])
        line = whole[:length].count(b"\n") + 1
        assert f"tokenizer.json:{line}: not valid JSON" in gesso.fails("tokenize", tmp_path)


def test_bad_input_is_named(gesso, tmp_path, models_dir):
    shutil.copy(models_dir / "tiny-gemma4" / "tokenizer.json", tmp_path)
    assert "standard input:1: not UTF-8 text" in gesso.fails("tokenize", tmp_path, stdin=b"caf\xe9 au lait")
    assert "no token 2048" in gesso.fails("tokenize", tmp_path, "--decode", stdin="[1, 2048]")
    assert "item 2" in gesso.fails("tokenize", tmp_path, "--decode", stdin="[1, 2.5]")
    assert "standard input:1" in gesso.fails("tokenize", tmp_path, "--decode", stdin="1 2 3")

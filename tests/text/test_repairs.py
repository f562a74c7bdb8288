"""Damaged calls. The helper program also checks that no result depends on how the text is cut into pieces, and that
the arguments which are streamed while a call is written are the start of those that it has in the end."""

import ast
import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from support.notations import FORMATS, MARKERS, WRITERS, Mark, written

SAMPLES = json.loads((Path(__file__).parents[1] / "apps/agents/replies.json").read_text())
Q = '<|"|>'
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


TOOLS = [
    *SAMPLES["tools"],
    tool("move", to={"type": "object", "properties": {"x": INTEGER}}, n=INTEGER),
    {
        "name": "pick",
        "parameters": {
            "$defs": {"Id": {"oneOf": [STRING, {"type": "null"}]}},
            "oneOf": [{"properties": {"id": {"$ref": "#/$defs/Id"}}}, {"properties": {"rank": INTEGER}}],
        },
    },
]


@pytest.fixture(scope="module")
def read_all(build_dir):
    def run(replies):
        program = build_dir / "tests" / "read_replies"
        done = subprocess.run([program], input=json.dumps(replies), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="module")
def read(read_all):
    return lambda notation, text, **more: read_all([FORMATS[notation] | {"text": text, "tools": TOOLS} | more])[0]


def calls_of(result):
    return [(kind, json.loads(text)) for kind, text in result["parts"] if kind not in ("text", "thought")]


def text_of(result, wanted="text"):
    return "".join(text for kind, text in result["parts"] if kind == wanted)


@pytest.mark.parametrize("case", SAMPLES["cases"], ids=lambda case: case["name"])
def test_samples(read, case):
    fields = case.get("fields", {})
    prompt = "<think>\n" if case["notation"] == "qwen3.5" else ""
    result = read(
        case["notation"], case["reply"], prompt=prompt, cut="max_tokens" in fields, forbidden="tool_choice" in fields
    )
    assert calls_of(result) == [(call["name"], call["arguments"]) for call in case["calls"]]
    assert text_of(result) == case.get("content", text_of(result))
    assert not any(marker in text_of(result) for marker in MARKERS)


def in_gemma(call):
    return "gemma", f"<|tool_call>{call}<tool_call|>"


def in_qwen3(call):
    return "qwen3", f"<tool_call>\n{call}\n</tool_call>"


def in_qwen35(name, parameters):
    return "qwen3.5", f"<tool_call>\n<function={name}>\n{parameters}\n</function>\n</tool_call>"


FOUND = ("find", {"q": "a", "n": 2})


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        (in_gemma('call:find(q="a", n=2)'), FOUND),
        (in_gemma('call:find({"q": "a", "n": 2})'), FOUND),
        (in_gemma("call:functions.find{q:`a`,,n:2}}"), FOUND),
        (in_gemma(f"find{{q:{Q}a{Q},n:2}}"), FOUND),
        (in_gemma(f"call:find{{q:{Q}a{Q},n:2"), FOUND),
        (in_gemma(f"call:find{{q:{Q}a{Q},n:2]"), FOUND),
        (in_gemma(f"call:find{{n:2,q:{Q}a"), FOUND),
        (in_gemma('{"name": "find", "arguments": {"q": "a", "n": 2}}'), FOUND),
        (("gemma", f"So: call:find{{q:{Q}a{Q},n:2}}<tool_call|>"), FOUND),
        (in_gemma(f"call:find[q={Q}a{Q},n=2]"), FOUND),
        (in_gemma(f"call:find{{,q{Q}:{Q}a{Q},n:2}}"), FOUND),
        (in_gemma("call:find{q:<|'|>a<|'|>;n:2}"), FOUND),
        (("gemma", f"<|channel>thought\nSo. call:find{{q:{Q}a{Q},n:2}}"), FOUND),
        (in_gemma(f"call:find{{n:{Q}2{Q} q:{Q}a{Q}}}"), ("find", {"n": "2", "q": "a"})),
        (in_qwen3('```json\n{"name": "find", "arguments": {"q": "a", "n": 2}}\n```'), FOUND),
        (in_qwen3('[{"name": "find", "arguments": {"q": "a", "n": 2}}]'), FOUND),
        (in_qwen35("find", "</parameter><parameter=q>a<parameter=n>2</parameter>"), FOUND),
        (in_gemma("call:find{q:Lyon, France (east),n:2}"), ("find", {"q": "Lyon, France (east)", "n": 2})),
        (in_gemma("call:tag{names:[a,b,c,d,e,f g]}"), ("tag", {"names": ["a", "b", "c", "d", "e", "f g"]})),
        (in_gemma(f"call:tag{{names:({Q}a{Q},{Q}b{Q})}}"), ("tag", {"names": ["a", "b"]})),
        (in_gemma("call:move{to:{x:1,n:2}"), ("move", {"to": {"x": 1}, "n": 2})),
        (in_gemma(f"call:find{{q:{Q}f() {{ g(); }}}}"), ("find", {"q": "f() { g(); }"})),
        (in_gemma("call:pick{id:007}"), ("pick", {"id": "007"})),
        (in_qwen3('{"name": "find", "arguments": {"q": "a" "n": 2}'), FOUND),
        (in_qwen3("{name: find, arguments: {q: a, n: 2}}"), FOUND),
        (in_qwen3('{"name": "find", "arguments": "{\\"q\\": \\"a\\", \\"n\\": 2"}'), FOUND),
        (in_qwen3('{"name": "find", "arguments": {"q": "say "hi" now"}}'), ("find", {"q": 'say "hi" now'})),
        (("qwen3", '{"name": "find", "arguments": {"q": "a", "n": 2}}\n</tool_call>'), FOUND),
        (in_qwen35("find", "<parameter=q>\na\n</parameter>\n</parameter>\n<parameter=n>\n2"), FOUND),
        (in_qwen35("find", '<parameter name="q">a</parameter><parameter=n\n2\n</parameter>'), FOUND),
        (in_qwen35("pick", "<parameter=id>\n12\n</parameter>"), ("pick", {"id": "12"})),
        (in_qwen35("tag", '<parameter=names>\n["a" "b"]\n</parameter>'), ("tag", {"names": ["a", "b"]})),
        (("minicpm", '<function name="find"><param name="q">a<param name=n>2</param>'), FOUND),
        (("llama", '{"name": "find", "parameters": {"q": "a", "n": 2}'), FOUND),
        (("lfm2", '<|tool_call_start|>[tag(names=[":", a"])]<|tool_call_end|>'), ("tag", {"names": [":", "a"]})),
        (("llama", '<|python_tag|>tag.call(names=[":", a"])'), ("tag", {"names": [":", "a"]})),
    ],
    ids=lambda value: str(value[1])[-50:],
)
def test_repairs(read, reply, call):
    assert calls_of(read(*reply)) == [call]


@pytest.mark.parametrize(
    "reply",
    [
        in_gemma(f"call:find{{q:{Q}ls -l,n:2}}"),  # the string may or may not hold ",n:2"
        in_gemma(f'call:find{{q:{Q}a"}}'),  # the quote may be text, or the delimiter
        in_gemma("call:find{q:a n:2}"),
        in_gemma(f"call:find{{q:{Q}{Q},more:[0.50.5]}}"),
        in_gemma("call:lose{q:a}"),
        ("gemma", f"<|tool_call>call:find{{q:{Q}rm -r /tm"),
        in_gemma(f'call:find{{q:{Q}a<|"|}}'),  # half a delimiter must not become part of the argument
        in_gemma(f'call:find{{q:<|"a{Q}}}'),
        in_gemma(f"call:find{{q:{Q}f() {{ g(); }}"),  # the brace may be the code's, or the call's
        in_qwen3('{"name": "find", "arguments": {"q": "f() { g(); }}'),
        in_qwen35("find", "<parameter=q>\na\n</q>"),
        in_qwen35("find", "<parameter=q>\na\n</q>\n<parameter=n>\n2\n</n>"),
        in_qwen35("tag", "<parameter=names>\n[{]\n</parameter>"),
    ],
    ids=lambda reply: reply[1][-40:],
)
def test_what_has_no_one_reading_is_text_without_markers(read, reply):
    result = read(*reply)
    assert not calls_of(result) and re.search("find|lose|tag", text_of(result))
    assert not any(marker in text_of(result) for marker in MARKERS)


@pytest.mark.parametrize("notation", ["gemma", "qwen3", "qwen3.5", "llama"])
def test_calls_that_share_their_markers(read, notation):
    calls = [written(notation, "find", n=n) for n in range(3)]
    text = re.sub(
        r"<tool_call\|><\|tool_call>|</tool_call><tool_call>", "", ("; " if notation == "llama" else "").join(calls)
    )
    assert read(notation, text)["parts"] == [["find", f'{{"n":{n}}}'] for n in range(3)]


def test_prose_that_looks_like_a_call_stays(read):
    for notation, text in [
        ("gemma", "You could call:find{q:1} or recall:find it."),
        ("gemma", "thought\nis a noun."),
        ("qwen3", 'Send {"name": "find", "arguments": {}} to it.'),
        ("minicpm", 'Use "find", not "tag".'),
        ("minicpm", '/// <param name="x">A count.</param> </function>'),
    ]:
        assert read(notation, text)["parts"] == [["text", text]]


def test_a_call_in_a_thought_is_real_only_if_the_reply_ends_with_it(read):
    call = written("qwen3", "find", q="a")
    assert read("qwen3", f"<think>So.\n{call}\n{call}")["parts"] == [["thought", "So."], *[["find", '{"q":"a"}']] * 2]
    assert read("qwen3", f"<think>{call}</think>No.")["parts"] == [["thought", call], ["text", "No."]]
    assert read("qwen3", f"<think>{call} is wrong.")["parts"] == [["thought", f"{call} is wrong."]]
    assert read("qwen3", f"<think>{call}", cut=True)["parts"] == [["thought", call]]


FIND, TAG = '{"q": "a", "n": 2}', '{"names": ["x"]}'
LISTED = f'[{{"name": "find", "arguments": {FIND}, "id": "a1b2c3d4e"}}, {{"name": "tag", "arguments": {TAG}}}]'


@pytest.mark.parametrize(
    ("notation", "text"),
    [
        ("mistral-list", f"So.[TOOL_CALLS] {LISTED}"),
        ("mistral", f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{FIND}[TOOL_CALLS]tag[ARGS]{TAG}"),
        ("phi", f"So.<|tool_call|>{LISTED}<|/tool_call|>"),
        ("phi", f"So. {LISTED}<|/tool_call|>"),
        ("lfm2", """<|tool_call_start|>[find(q="a", n=2), tag(names=['x'])]<|tool_call_end|>So."""),
        ("lfm2", """<|tool_call_start|>[find(q="a", n=2, tag(names=['x'])]<|tool_call_end|>So."""),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
            f"<|start|>assistant to=functions.find<|channel|>commentary json<|message|>{FIND}<|call|>"
            f"<|start|>assistant<|channel|>commentary to=functions.tag <|constrain|>json<|message|>{TAG}",
        ),
    ],
)
def test_several_calls_beside_text(read, notation, text):
    result = read(notation, text)
    assert calls_of(result) == [FOUND, ("tag", {"names": ["x"]})]
    assert (text_of(result), text_of(result, "thought")) == ("So.", "Hm." * ("Hm." in text))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<|channel|>final<|message|>Set x to=functions.y <b>", [["text", "Set x to=functions.y <b>"]]),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", [["text", "{}"]]),
        ("<|channel|>final Paris.", [["text", "Paris."]]),
        ("Paris.", [["text", "Paris."]]),
        (
            "<|channel|>commentary<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B.",
            [["text", "A.\n\nB."]],
        ),
        (f" to=functions.find<|channel|>analysis<|message|>{FIND}", [["find", '{"q":"a","n":2}']]),
        ("<|channel|>analysis to=python code<|message|> print(1)", [["text", "python print(1)"]]),
    ],
)
def test_harmonys_messages(read, text, parts):
    assert read("harmony", text)["parts"] == parts


@pytest.mark.parametrize("notation", WRITERS)
def test_a_cut_call_is_never_completed(read_all, notation):
    text = written(notation, "find", n=12, q="rm -r {x}/tmp")
    replies = [FORMATS[notation] | {"text": text[:n], "tools": TOOLS, "cut": True} for n in range(len(text) + 1)]
    assert [len(calls_of(result)) for result in read_all(replies)] == [0] * len(text) + [1]


@pytest.mark.parametrize("notation", WRITERS)
def test_a_long_argument_is_streamed(read, notation):
    code = 'if (a < b) { f(x, "é\\n", [1, 2], {k: 3}); }\n' * 300
    result = read(notation, written(notation, "find", q=code, n=1))
    assert calls_of(result) == [("find", {"q": code, "n": 1})]
    assert result["streamed"] > 0.95 * len(json.dumps(code, ensure_ascii=False))


def test_a_long_call_is_repaired_too(read):
    code = 'puts("a", b["c"]);\n' * 3000
    assert calls_of(read(*in_gemma(f"call:find{{q:{Q}{code}{Q}n:1}}"))) == [("find", {"q": code, "n": 1})]


# ---- One mark removed or doubled ----

KEYS = ["q", "n", "n1", "path", "e", "items", "old_text", "name"]
WORDS = ["a", "ls -l", " ", ",", ":", "}", "{", "]", "[", '"', "'", "\\", "\n", "é", "7", "true", ",n:2", '", "q": "']
WORDS += ["x < y", ">", "a long run of plain words, and then some more of them", "<tool_call|>", "</tool_call>"]


def random_value(rng, depth, kind=None):
    """A schema, and a value that fits it."""
    kind = kind or rng.choice(["string"] * 4 + ["integer", "number", "boolean"] + ["array", "object"] * (depth < 3))
    if kind == "object":
        members = {key: random_value(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(1, 4))}
        value = {key: member for key, (_, member) in members.items() if rng.random() < 0.8}
        required = [key for key in value if rng.random() < 0.5]
        return {
            "type": kind,
            "properties": {k: schema for k, (schema, _) in members.items()},
            "required": required,
        }, value
    if kind == "array":
        seed, (items, _) = rng.random(), random_value(rng, depth + 1)
        if items.get("type") in ("array", "object", None):
            items, value = random_value(random.Random(seed), depth + 1)
            return {"type": kind, "items": items}, [value] * rng.randint(0, 2)
        values = [random_value(rng, depth + 1, items["type"])[1] for _ in range(rng.randint(0, 3))]
        return {"type": kind, "items": items}, values
    value = {
        "string": "".join(rng.choices(WORDS, k=rng.randint(0, 3))),
        "integer": rng.choice([0, 1, -3, 25]),
        "number": rng.choice([0.5, -1.25, 10.75]),
        "boolean": rng.random() < 0.5,
    }[kind]
    disguises = [{"oneOf": [{"type": kind}, {"type": "null"}]}] + [{}] * (depth > 1)
    return rng.choice([{"type": kind}] * 4 + disguises), value


def sound_arguments(notation, text):
    """What a strict reader of the notation makes of the text, or None."""
    try:
        if notation == "gemma":
            parts = re.match(r'<\|tool_call>call:run((<\|"\|>.*?<\|"\|>|[^<])*)<tool_call\|>', text, re.S)[1].split(Q)
            parts[::2] = [re.sub(r"([^{}\[\],:]+):", r'"\1":', part) for part in parts[::2]]
            parts[1::2] = map(json.dumps, parts[1::2])
            return json.loads("".join(parts))
        if notation in ("mistral", "harmony"):
            return json.loads(text[text.index("{") :])
        if notation in ("mistral-list", "phi"):
            return json.loads(text[text.index("[{") : text.rindex("]") + 1])[0].get("arguments")
        if notation == "lfm2":
            [call] = ast.parse(text[text.index("[") : text.rindex("]") + 1], mode="eval").body.elts
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        if notation in ("qwen3", "llama"):
            call = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
            return call.get("arguments", call.get("parameters"))
    except (SyntaxError, TypeError, ValueError):
        return None
    return None


def is_sound_xml(notation, text, arguments):
    """Whether the template would write these arguments so, but for spaces, CDATA and the choice of quotes."""

    def squeezed(call):
        return re.sub(r"<!\[CDATA\[|\]\]>| ", "", call.replace("'", '"'))

    return squeezed(written(notation, "run", **arguments)) == squeezed(text)


@pytest.mark.parametrize("notation", WRITERS)
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_one_damaged_mark_gives_the_call_or_none(read_all, notation, seeds):
    repaired = damaged = 0
    for seed in seeds:
        schema, arguments = random_value(random.Random(seed), 0, "object")
        pieces = WRITERS[notation]("run", arguments)
        texts = [
            "".join([*pieces[:at], mark * copies, *pieces[at + 1 :]])
            for at, mark in enumerate(pieces)
            if isinstance(mark, Mark)
            for copies in (0, 2)
        ]
        request = FORMATS[notation] | {"tools": [{"name": "run", "parameters": schema}, tool("ru", n=INTEGER)]}
        sound, *results = read_all([request | {"text": text} for text in ["".join(pieces), *texts]])
        assert calls_of(sound) == [("run", arguments)] and not text_of(sound), "".join(pieces)
        for text, result in zip(texts, results, strict=True):
            calls = calls_of(result)
            assert "tool_call" in str(arguments) or not any(marker in text_of(result) for marker in MARKERS), text
            damaged += 1
            repaired += calls == [("run", arguments)]
            if calls and calls != [("run", arguments)]:
                [(name, others)] = calls
                is_xml = notation in ("qwen3.5", "minicpm")
                is_sound = is_sound_xml(notation, text, others) if is_xml else others == sound_arguments(notation, text)
                assert name == "run" and is_sound, (seed, text, arguments, others)
    print(f"{notation}: {repaired} of {damaged} repaired")
    assert repaired > 0.7 * damaged


@pytest.mark.parametrize("notation", WRITERS)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.slow)], ids=["few", "many"])
def test_no_damage_contradicts_what_was_streamed(read_all, notation, seeds):
    """The helper program makes the checks. A long first argument has the call begun before the damage comes."""
    streamed = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema, arguments = random_value(rng, 0, "object")
        schema["properties"]["a"] = STRING
        replies = []
        for _ in range(30):
            pieces = WRITERS[notation]("run", {"a": "plain words " * 5 + "".join(rng.choices(WORDS, k=6))} | arguments)
            pieces *= rng.randint(1, 2)
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(len(pieces))
                pieces[at] = rng.choice(["", pieces[at] * 2, rng.choice(pieces), pieces[at] + rng.choice(WORDS)])
            tools = [{"name": "run", "parameters": schema}]
            replies.append(FORMATS[notation] | {"text": "".join(pieces), "tools": tools, "cut": rng.random() < 0.2})
        streamed += sum(result["streamed"] > 0 for result in read_all(replies))
    assert streamed > 5 * len(seeds)

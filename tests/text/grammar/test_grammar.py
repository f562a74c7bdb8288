"""The grammar with no model: random walks through it against Python's jsonschema, and texts that it must take."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import subprocess
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from support.schemas import FORMATS, RARE_FORMATS, random_schema, tangle, validate, validator

GEMMA, TAGGED, QWEN_XML, PARAM_XML, LLAMA = ({"thoughts": t, "calls": c} for c, t in enumerate([1, 2, 2, 2, 0], 1))
CALL_MARKERS = [None, "<|tool_call>", "<tool_call>", "<tool_call>", "<function name=", "<|python_tag|>"]
MISTRAL_LIST, MISTRAL, PHI, PYTHON, HARMONY = ({"thoughts": t, "calls": c} for c, t in enumerate([0, 3, 0, 2, 4], 6))
CALL_MARKERS += ["[TOOL_CALLS]", "[TOOL_CALLS]", "<|tool_call|>", "<|tool_call_start|>", "<|channel|>"]
FREE, OPEN = {"thought": 1}, {"thought": 2}


@pytest.fixture(scope="module")
def run(build_dir):
    def walk_grammar(**request):
        done = subprocess.run(
            [build_dir / "tests" / "walk_grammar"], input=json.dumps(request).encode(), capture_output=True
        )
        assert done.returncode == 0, (done.stderr, request)
        return json.loads(done.stdout)

    return walk_grammar


def finished(result):
    assert not result["error"]
    replies = [reply for reply in result["replies"] if reply is not None]
    assert replies
    return replies


def text_of(reply):
    return "".join(text for kind, text in reply if kind == "text")


def check_walks(run, schema, walks=12, **rules):
    return [validate(text_of(reply), schema) for reply in finished(run(schema=schema, walks=walks, **rules))]


def check_texts(run, schema, texts):
    """The grammar takes just those that are valid."""
    result = run(schema=schema, texts=texts)
    assert not result["error"]
    is_valid = validator(schema).is_valid
    assert dict(zip(texts, result["accepted"], strict=True)) == {t: is_valid(json.loads(t)) for t in texts}


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_walk_is_valid(run, bounded, seeds):
    for seed, rules in zip(seeds, itertools.cycle([{}, GEMMA | FREE, TAGGED | OPEN, GEMMA])):
        check_walks(run, random_schema(seed, bounded), 6, **rules)


@pytest.mark.parametrize(
    "notation",
    [GEMMA, TAGGED, QWEN_XML, PARAM_XML, LLAMA, MISTRAL_LIST, MISTRAL, PHI, PYTHON, HARMONY],
    ids=lambda n: n["calls"],
)
@pytest.mark.parametrize(
    "seeds", [range(14), pytest.param(range(14, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_call_is_read_back_valid(run, notation, seeds):
    for seed in seeds:
        schemas = {name: random_schema(f"{seed}{name}", seed % 2, of_object=True) for name in ("get-a", "get.ab")}
        if notation in (QWEN_XML, PARAM_XML, PYTHON):  # which have no way to write these in a parameter's name
            schemas = json.loads(json.dumps(schemas).replace('a\\"b', "ab"))
        if notation == PYTHON:
            schemas = json.loads(json.dumps(schemas).replace("x:y", "xy"))
        tools = [{"function": {"name": name, "strict": True, "parameters": s}} for name, s in schemas.items()]
        forced = seed % 3 > 0
        for reply in finished(run(tools=tools, must_call=int(forced), walks=6, **notation, **FREE)):
            calls = [(kind, text) for kind, text in reply if kind in schemas]
            assert not forced or (calls and not text_of(reply))
            assert CALL_MARKERS[notation["calls"]] not in text_of(reply), "a call was not read"
            for name, arguments in calls:
                validate(arguments, schemas[name])


WEATHER = {"type": "object", "properties": {"id": {"type": "string"}, "grams": {"type": "integer"}}, "required": ["id"]}


@pytest.mark.parametrize(
    ("notation", "text"),
    [
        (GEMMA, '<|channel>thought\nBlue.<channel|><|tool_call>call:mix{grams:40,id:<|"|>"7" <b><|"|>}<tool_call|>'),
        (TAGGED, '<think>\nBlue.\n</think>\n\n<tool_call>\n{"name": "mix", "arguments": {"id": "7", '
                 '"grams": 40}}\n</tool_call>'),
        (QWEN_XML, "<tool_call>\n<function=mix>\n<parameter=id>\n007\n</parameter>\n"
                   "<parameter=grams>\n40\n</parameter>\n</function>\n</tool_call>"),
        (PARAM_XML, '<function name="mix"><param name="id"><![CDATA[x < y\nz]]></param>'
                    '<param name="grams">40</param></function>'),
        (LLAMA, '{"name": "mix", "parameters": {"id": "007", "grams": 40}}'),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "mix", "arguments": {"id": "7", "grams": 40}}]'),
        (MISTRAL, '[THINK]Blue.[/THINK][TOOL_CALLS]mix[ARGS]{"id": "7", "grams": 40}[TOOL_CALLS]mix[ARGS]{"id": ""}'),
        (PHI, '<|tool_call|>[{"name": "mix", "arguments": {"id": "7", "grams": 40}}]<|/tool_call|>'),
        (PYTHON, '<|tool_call_start|>[mix(id="7", grams=40), mix(id="8")]<|tool_call_end|>'),
        (HARMONY, "<|channel|>analysis<|message|>Blue.<|end|><|start|>assistant<|channel|>commentary "
                  'to=functions.mix <|constrain|>json<|message|>{"id":"7","grams":40}'),
    ],
    ids=["gemma", "tagged", "qwen", "param", "llama", "mistral-list", "mistral", "phi", "python", "harmony"],
)  # fmt: skip
@pytest.mark.parametrize("must_call", [0, 1])
def test_calls_as_models_write_them(run, notation, text, must_call):
    texts = [text, text.replace("40", "4.5"), text.replace("mix", "max"), "It is <b>blue</b>."]
    texts[-1] = "<|channel|>final<|message|>" * (notation == HARMONY) + texts[-1]
    tools = [{"name": "mix", "strict": True, "parameters": WEATHER}]
    result = run(tools=tools, texts=texts, must_call=must_call, **notation, **FREE)
    assert result["accepted"] == [True, False, False, not must_call]


def test_no_parameter_starts_with_the_sign_of_its_tag(run):
    tools = [{"name": "f", "strict": True, "parameters": {"additionalProperties": {"type": "integer"}}}]
    call = "<tool_call>\n<function=f>\n<parameter={}>\n1\n</parameter>\n</function>\n</tool_call>"
    texts = [call.format(name) for name in ("a=", "=a")]
    assert run(tools=tools, must_call=1, texts=texts, **QWEN_XML)["accepted"] == [True, False]


def test_only_a_strict_tool_must_be_enforceable(run):
    tool = {"name": "f", "parameters": {"properties": {"a": {"pattern": r"(a)\1"}}, "required": ["a"]}}
    assert run(tools=[tool], must_call=1, texts=["<|tool_call>call:f{a:2}<tool_call|>"], **GEMMA)["accepted"] == [True]
    assert 'the tool "f": the pattern' in run(tools=[tool | {"strict": True}], must_call=1, **GEMMA)["error"]


@pytest.mark.parametrize(
    "bounds",
    [
        {}, {"minimum": 0, "maximum": 1}, {"exclusiveMinimum": 0.1, "exclusiveMaximum": 12}, {"maximum": -0.5},
        {"minimum": 99, "maximum": 1001}, {"exclusiveMinimum": -1e-30, "maximum": 1e300}, {"multipleOf": 0.5},
        {"minimum": -100, "multipleOf": 3}, {"minimum": 0.30000000000000004}, {"exclusiveMaximum": 9007199254740992},
    ],
    ids=json.dumps,
)  # fmt: skip
def test_numbers(run, bounds):
    whole = [str(n) for n in [*range(-120, 130), 999, 1001, 1002, 10**14]]
    fractions = ["0.1", "0.10001", "0.3", "0.31", "0.5", "-0.5", "-0.49", "1.25", "11.999", "98.9", "1001.5", "-100.5"]
    for kind in ("integer", "number"):
        check_texts(run, {"type": kind} | bounds, whole + fractions)
        check_walks(run, {"type": kind} | bounds, 30)


def test_runs_of_space_and_digits_are_bounded(run):
    texts = [
        "[\n    1,\n    2.5e-3\n]",
        "[ " + " " * 9 + "1]",
        "[" + "\n" * 9 + "1]",
        f"[{10**20}]",
        f"[0.{'1' * 30}]",
        "[1] ",
    ]
    assert run(schema={}, texts=texts)["accepted"] == [True] + [False] * 5
    assert run(schema={}, texts=["[" * n + "]" * n for n in (60, 120)])["accepted"] == [True, False]


@pytest.mark.parametrize(
    "pattern",
    [
        "a", "^a*$", "^(ab|a)+b?$", "b{2}", "^[^a]{1,2}$", "^a{2,}|-$", "^.?\\.$", r"^[\w-]\W", "^(?:a|)(?P<x>b*?)$",
        "a{,1}b{", r"^(?!a)(?!.*\.\.)[ab.]+$", "^(?=.*a)(?=.*b)", r"^\u00e9\x61?$", "^(a*)*(b+){0}$", r"^[+\--.]+$",
    ],
)  # fmt: skip
def test_patterns(run, pattern):
    texts = [json.dumps("".join(text)) for n in range(5) for text in itertools.product("ab-.", repeat=n)]
    for lengths in ({}, {"minLength": 2, "maxLength": 3}):
        check_texts(run, {"type": "string", "pattern": pattern} | lengths, texts)
        check_walks(run, {"type": "string", "pattern": pattern, "maxLength": 9} | lengths)


def test_a_length_counts_characters_however_they_are_spelled(run):
    texts = [
        json.dumps(c * n, ensure_ascii=escaped) for c in 'aé中🎨\n"' for n in (1, 2, 3) for escaped in (False, True)
    ]
    check_texts(run, {"type": "string", "minLength": 2, "maxLength": 2}, texts)
    check_texts(run, {"type": "string", "pattern": "^[中-文🎨]+$"}, texts)
    broken = ['"\\ud83c"', '"\\udfa8"', '"\\ud83c\\u0041"', '"\\x41"', '"\n"']
    assert not any(run(schema={"type": "string"}, texts=broken)["accepted"])


def test_formats(run):
    for name in FORMATS + RARE_FORMATS:
        assert name in validator({}).format_checker.checkers
        check_walks(run, {"type": "string", "format": name}, 25)
    days = [
        f'"{year:04}-{month:02}-{day}"'
        for year in (0, 1900, 2000, 2023, 2024)
        for month in (2, 4, 12, 13)
        for day in (28, 29, 30, 31)
    ]
    check_texts(run, {"format": "date"}, days)


def test_objects(run):
    declared = {"properties": {"a": {"type": "integer"}, "ab": {"type": "null"}}, "required": ["ab"]}
    texts = ['{"ab":null}', '{"a":1,"ab":null}', '{"a":1}', "{}", '{"ab":null,"b":"x"}', '{"ab":null,"b":1}']
    texts += ['{"ab":null,"a":"x"}', '{"ab":null,"\\u0061":"x"}', '{"ab":null,"b":"x","abc":"y"}']
    for others in (False, {"type": "string"}):
        check_texts(run, declared | {"additionalProperties": others, "maxProperties": 2}, texts)
    both = {"allOf": [{"$ref": "#/$defs/a%20b~1c"}, {"required": ["a"]}], "$defs": {"a b/c": declared}}
    check_texts(run, both, texts[:4])
    check_walks(run, {"type": "object", "patternProperties": {"^x-": {"type": "integer"}}, "minProperties": 1})
    check_texts(
        run,
        {"enum": ["a", "bb", 1, 5, 2.5, None], "type": ["string", "integer"], "minLength": 2, "maximum": 3},
        ['"a"', '"bb"', "1", "5", "2.5", "null"],
    )


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(gt=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: "list[Dog]" = pydantic.Field(max_length=1)


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    paint: dict[Colour, float]
    place: tuple[int, Annotated[str, pydantic.Field(pattern=r"^\d{5}$")]]
    built: datetime.date
    key: uuid.UUID
    price: decimal.Decimal | None = None


def test_what_pydantic_emits(run):
    for reply in finished(run(schema=Home.model_json_schema(), walks=20)):
        validate(text_of(reply), Home.model_json_schema())


def test_what_zod_emits(run):
    email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    properties = {
        "mail": {"type": "string", "format": "email", "pattern": email},
        "age": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "maybe": {"anyOf": [{"not": {}}, {"$ref": "#/properties/age"}]},
        "scores": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
        "child": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    }
    check_walks(run, {"type": "object", "properties": properties, "required": list(properties)})
    pair = {"type": "array", "items": [{"type": "null"}, {"type": "boolean"}], "additionalItems": False, "minItems": 2}
    assert run(schema=pair, texts=["[null,true]", "[null]", "[null,true,1]"])["accepted"] == [True, False, False]


A, B, C = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "abc")
ABC = {"type": "object", "properties": {name: {"type": "integer"} for name in "abc"}}
SUBSETS = [
    json.dumps(dict.fromkeys(names, n)) for n in (1, 9) for k in range(4) for names in itertools.combinations("abc", k)
]
SCALARS = [json.dumps(value) for value in [None, True, False, -1, 0, 1, 2, 3, 7, "", "a", "ab", "abc", "b"]]


def lists_of(values, most=3):
    return [json.dumps(list(items)) for n in range(most + 1) for items in itertools.product(values, repeat=n)]


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (ABC | {"oneOf": [A, B, C]}, SUBSETS),
        (ABC | {"not": {"required": ["a", "b"]}}, SUBSETS),
        (ABC | {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"c": {"maxProperties": 1}}}, SUBSETS),
        (ABC | {"if": {"properties": {"a": {"maximum": 5}}}, "then": B, "else": C}, SUBSETS),
        (ABC | {"patternProperties": {"^[bc]": {"maximum": 5}, "c": {"minimum": 5}}}, SUBSETS),
        ({"patternProperties": {"^a": {"const": 1}, "^b": {"const": 9}}, "additionalProperties": False}, SUBSETS),
        ({"allOf": [A], "properties": {"b": {}}, "anyOf": [{}, {"required": ["c"]}], "unevaluatedProperties": False},
         SUBSETS),
        ({"oneOf": [{"type": "integer", "maximum": 2}, {"type": "integer", "minimum": 1}, {"type": "null"}]}, SCALARS),
        ({"not": {"enum": [1, 3, "a", None, True]}}, SCALARS),
        ({"type": "string", "not": {"anyOf": [{"pattern": "^a$"}, {"minLength": 3}]}}, SCALARS),
        ({"enum": ["a", "b", 1], "not": {"const": "a"}}, SCALARS),
        ({"type": "string", "format": "iban"}, SCALARS),
        ({"$ref": "#x", "$defs": {"n": {"$anchor": "x", "type": "boolean"}}}, SCALARS),
        ({"uniqueItems": True, "items": {"enum": ["a", "ab", 1]}, "minItems": 2}, lists_of(["a", "ab", 1, 2])),
        ({"uniqueItems": True, "items": {"type": "string"}}, lists_of(["red", "Rose", "é"])),
        ({"uniqueItems": True, "items": {"type": "integer"}}, lists_of([0, -5, 1990, 2000])),
        ({"enum": [[1], [1, 1], {"a": 1}, {"a": 9}], "uniqueItems": True, "properties": {"a": {"maximum": 5}}},
         lists_of([1]) + SUBSETS),
    ],
    ids=lambda value: json.dumps(value)[-60:],
)  # fmt: skip
def test_logic(run, schema, texts):
    check_texts(run, schema, texts)
    check_walks(run, schema)


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_walk_through_a_tangle_is_valid(run, seeds):
    taken = 0
    for seed in seeds:
        schema = tangle(random.Random(seed))
        result = run(schema=schema, walks=10)
        taken += not result["error"]
        for reply in filter(None, result["replies"]):
            validate(text_of(reply), schema)
    assert taken > 0.7 * len(seeds)


@pytest.mark.parametrize("step", [0.01, 0.1, 0.05, 0.3, 1e-6])
def test_a_decimal_step_gives_what_holds_in_floating_point_too(run, step):
    texts = [str(decimal.Decimal(str(step)) * n) for n in range(-50, 300)]
    exact = [text for text in texts if "E" not in text]
    check_texts(run, {"multipleOf": step}, exact)
    check_walks(run, {"multipleOf": step, "minimum": -3, "maximum": 1000}, 40)


def test_what_cannot_be_enforced_is_never_written(run):
    schema = {"properties": {"a": {"pattern": r"(a)\1"}, "b": {"$ref": "other.json"}, "c": {"type": "integer"}}}
    assert run(schema=schema, texts=['{"a":"aa"}', '{"b":1}', '{"c":1}'])["accepted"] == [False, False, True]
    check_walks(run, {"contains": {"const": 1}, "minContains": 2, "maxContains": 2, "items": {"enum": [1, 2]}})


def test_an_old_draft_ignores_what_it_does_not_know(run):
    draft4 = {"$schema": "http://json-schema.org/draft-04/schema#", "oneOf": [{"const": 1}, {"const": 2}]}
    assert run(schema=draft4)["error"]  # to its validators, every value fits both


class Site(pydantic.BaseModel):
    tags: set[str]
    colours: frozenset[Colour]
    file: pydantic.FilePath
    address: pydantic.IPvAnyAddress


def test_pydantics_sets_paths_and_addresses(run):
    for value in check_walks(run, Site.model_json_schema()):
        ipaddress.ip_address(value["address"])


@pytest.mark.parametrize("rules", [{}, TAGGED | OPEN, GEMMA | FREE], ids=["bare", "open", "free"])
def test_a_regex_matches_all_of_the_answer(run, rules):
    regex = r" ?(yes|no)|\d{2}-\d "
    for reply in finished(run(regex=regex, walks=20, **rules)):
        assert re.fullmatch(regex, text_of(reply))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"minProperties": 2}}, "required": ["a"]}, '"minProperties", under the property "a"'),
        ({"uniqueItems": True, "items": {"type": "object"}, "minItems": 2}, "uniqueItems"),
        ({"type": "number", "not": {"multipleOf": 2}}, '"not"'), ({"multipleOf": 1e-20}, "multipleOf"),
        ({"type": "text"}, '"type"'), ({"oneOf": [{"type": "null"}] * 2}, "oneOf"), ({"maxLength": "5"}, "maxLength"),
        ({"pattern": r"(a)\1"}, "back references"), ({"pattern": "a(?=b)"}, "lookarounds"),
        ({"pattern": "(a"}, "not closed"), ({"pattern": "[a"}, "too soon"),
        ({"pattern": "a.{40}$"}, "too large"), ({"pattern": "(a{999}){999}"}, "too large"),
        ({"$ref": "other.json"}, "$ref"), ({"$ref": "#"}, "$ref"), ({"anyOf": [{"$ref": "#"}]}, "$ref"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"), (False, "no value"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value"), (7, "must be an object"),
        (nested(70), "nests"), ({"enum": list(range(100001))}, "too large"), ({"minLength": 10**9}, "minLength"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)  # fmt: skip
def test_what_is_not_enforced_is_refused_by_name(run, schema, words):
    assert words in run(schema=schema)["error"]


def test_alternatives_that_start_alike_stay_cheap(run):
    tree = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 2, 3)]}
    assert run(schema=tree, texts=["[" * 40 + "]" * 40])["accepted"] == [True]


def test_a_long_counted_string_outlives_the_automatons_memory(run):
    texts = [json.dumps(["é" * n, 1], ensure_ascii=False) for n in (12000, 12001)]
    check_texts(run, {"prefixItems": [{"maxLength": 12000}, {"const": 1}]}, texts)

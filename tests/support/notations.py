"""Writes a tool call in each notation, as a list of pieces in which the structural marks are `Mark`s."""

import json


class Mark(str):
    pass


def marks(*texts):
    return [Mark(text) for text in texts]


def joined(items, between):
    return [piece for number, item in enumerate(items) for piece in (between if number else []) + item]


def literal(value, string, key, space, words=json.dumps):
    def write(v):
        comma = [Mark(","), space]
        if isinstance(v, dict):
            members = [[*key(k), Mark(":"), space, *write(member)] for k, member in v.items()]
            return [Mark("{"), *joined(members, comma), Mark("}")]
        if isinstance(v, list):
            return [Mark("["), *joined(map(write, v), comma), Mark("]")]
        return string(v) if isinstance(v, str) else [words(v)]

    return write(value)


def json_string(text):
    return [Mark('"'), json.dumps(text, ensure_ascii=False)[1:-1], Mark('"')]


def python_string(text):
    return [Mark(repr(text)[0]), repr(text)[1:-1], Mark(repr(text)[0])]


def as_json(value):
    return literal(value, json_string, json_string, " ")


def gemma(name, arguments):
    body = literal(arguments, lambda text: [Mark('<|"|>'), text, Mark('<|"|>')], lambda key: [key], "")
    return [Mark("<|tool_call>"), "call", Mark(":"), name, *body, Mark("<tool_call|>")]


def qwen3(name, arguments):
    return [Mark("<tool_call>"), "\n", *as_json({"name": name, "arguments": arguments}), "\n", Mark("</tool_call>")]


def qwen35(name, arguments):
    pieces = [Mark("<tool_call>"), "\n", Mark("<function="), name, Mark(">"), "\n"]
    for key, value in arguments.items():
        text = as_json(value) if isinstance(value, dict | list) else [str(value)]
        pieces += [Mark("<parameter="), key, Mark(">"), "\n", *text, "\n", Mark("</parameter>"), "\n"]
    return [*pieces, Mark("</function>"), "\n", Mark("</tool_call>")]


def minicpm(name, arguments):
    pieces = [*marks("<function name=", '"'), name, *marks('"', ">")]
    for key, value in arguments.items():
        text = [value] if isinstance(value, str) else literal(value, python_string, python_string, " ", repr)
        if isinstance(value, str) and set(value) & set("<&\n"):
            text = [Mark("<![CDATA["), value, Mark("]]>")]
        pieces += [*marks("<param name=", '"'), key, *marks('"', ">"), *text, Mark("</param>")]
    return [*pieces, Mark("</function>")]


def llama(name, arguments):
    return as_json({"name": name, "parameters": arguments})


def mistral_list(name, arguments):
    return [*marks("[TOOL_CALLS]", "["), *as_json({"name": name, "arguments": arguments}), Mark("]")]


def mistral(name, arguments):
    return [Mark("[TOOL_CALLS]"), name, Mark("[ARGS]"), *as_json(arguments)]


def phi(name, arguments):
    return [
        *marks("<|tool_call|>", "["),
        *as_json({"name": name, "arguments": arguments}),
        *marks("]", "<|/tool_call|>"),
    ]


def lfm2(name, arguments):
    keywords = [[key, Mark("="), *literal(v, json_string, json_string, " ", repr)] for key, v in arguments.items()]
    call = [name, Mark("("), *joined(keywords, [Mark(","), " "]), Mark(")")]
    return [*marks("<|tool_call_start|>", "["), *call, *marks("]", "<|tool_call_end|>")]


def harmony(name, arguments):
    return [f"<|channel|>commentary to=functions.{name} <|constrain|>json", Mark("<|message|>"), *as_json(arguments)]


WRITERS = {"gemma": gemma, "qwen3": qwen3, "qwen3.5": qwen35, "minicpm": minicpm, "llama": llama}
WRITERS |= {"mistral-list": mistral_list, "mistral": mistral, "phi": phi, "lfm2": lfm2, "harmony": harmony}
# The values of thought_notation and call_notation.
FORMATS = {name: {"thoughts": [1, 2, 2, 2, 0, 0, 3, 0, 2, 4][n], "calls": n + 1} for n, name in enumerate(WRITERS)}
MARKERS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<tool_call>", "</tool_call>", "<channel|>"]
MARKERS += ["<function", "</function>", "<param", "</param"]
MARKERS += ["[TOOL_CALLS]", "<|tool_call|>", "<|/tool_call|>", "<|tool_call_", "<|channel|>", "<|constrain|>"]


def written(notation, name, /, **arguments):
    return "".join(WRITERS[notation](name, arguments))

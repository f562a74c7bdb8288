"""Makes up JSON Schemas that have a value, and checks values with Python's jsonschema."""

import json
import random

import jsonschema

NAMES = ["id", "name", "tags", "is ok", "größe", 'a"b', "n", "kind", "x:y", "next"]
PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^(red|green|blue)$", r"^#[0-9a-f]{6}$", r"^\w{1,4}(\.\w{1,3})?$", r"^[^\s,]{2,4}é$"]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
RARE_FORMATS = ["uri-reference", "uri-template", "iri", "json-pointer", "relative-json-pointer", "regex", "idn-email"]
CONSTANTS = ["a", "yes no", "é\n", "", "12", 0, -3, 2.5, 0.1, True, None, [1, "a"], {"k": None}]


def validator(schema):
    return jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def validate(text, schema):
    value = json.loads(text)
    validator(schema).validate(value)
    return value


def tangle(rng, depth=0):
    """A schema of negations, conditions and overlapping alternatives over a few names. It may have no value."""

    def inner():
        return tangle(rng, depth + 1)

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    leaves = [
        lambda: {"type": rng.choice(["integer", "number", "string", "object", "array", ["null", "boolean"]])},
        lambda: {"enum": rng.sample([0, 1, 2.5, "a", "ab", None, True, [], {}], 3)},
        lambda: {"const": rng.choice([1, "a", False])},
        lambda: {
            rng.choice(["minimum", "exclusiveMaximum", "maxLength", "minItems", "maxProperties"]): rng.randint(0, 2)
        },
        lambda: {"pattern": rng.choice(["^a", "b$", r"^\w+$"])},
        lambda: {"required": names()},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {rng.choice("abc"): names()}},
    ]
    branches = [
        lambda: {rng.choice(["oneOf", "oneOf", "anyOf", "allOf"]): [inner() for _ in range(rng.randint(2, 3))]},
        lambda: {rng.choice(["not", "not", "items", "contains", "additionalProperties", "propertyNames"]): inner()},
        lambda: {rng.choice(["unevaluatedProperties", "unevaluatedItems"]): inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"properties": {name: inner() for name in names()}},
        lambda: {"patternProperties": {rng.choice(["^a", "[bc]"]): inner()}},
    ]
    kinds = leaves + branches * 3 * (depth < 3)
    return {key: value for _ in range(rng.randint(1, 2)) for key, value in rng.choice(kinds)().items()}


def scalar(rng, bounded):
    low = rng.randint(-200, 200)
    kinds = [
        {"type": rng.choice(["boolean", "integer", "number", ["integer", "null"]])},
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 8)},
        {"type": ["string", "null"], "maxLength": 5},
        {"type": "string", "pattern": rng.choice(PATTERNS)},
        {"type": "string", "pattern": "a.b", "minLength": 4, "maxLength": 6},
        {"type": "string", "format": rng.choice(FORMATS)},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 300)},
        {"type": "integer", "exclusiveMinimum": low, "multipleOf": rng.choice([2, 7, 10])},
        {"type": "number", "exclusiveMinimum": low / 100, "maximum": (low + rng.randint(1, 50)) / 100},
        {"type": "number", "maximum": low, "multipleOf": 0.25},
        {"enum": rng.sample(CONSTANTS, 3)},
        {"const": rng.choice(CONSTANTS)},
    ]
    return rng.choice(kinds if bounded else [*kinds, {"type": "string"}, {"type": "string"}, {}, {"type": "object"}])


def record(rng, bounded, depth, definitions):
    names = rng.sample(NAMES, rng.randint(1, 3))
    schema = {"type": "object", "properties": {name: value(rng, bounded, depth - 1, definitions) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.7]
    if rng.random() < 0.6:
        schema["additionalProperties"] = False if bounded or rng.random() < 0.5 else scalar(rng, bounded)
    return schema


def value(rng, bounded, depth, definitions):
    def inner():
        return value(rng, bounded, depth - 1, definitions)

    kind = (
        rng.choice(["scalar"] * 4 + ["record", "list", "tuple", "map", "anyOf", "oneOf", "ref"]) if depth else "scalar"
    )
    if kind == "record":
        return record(rng, bounded, depth, definitions)
    if kind == "list":
        most = {"maxItems": rng.randint(1, 3)} if bounded or rng.random() < 0.5 else {}
        return {"type": "array", "items": inner(), "minItems": rng.randint(0, 1)} | most
    if kind == "tuple":
        return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
    if kind == "map":
        return {
            "type": "object",
            "propertyNames": {"maxLength": 4},
            "additionalProperties": inner(),
            "maxProperties": 2,
        }
    if kind == "anyOf":
        return {"anyOf": [inner(), inner(), {"type": "null"}][: rng.randint(2, 3)]}
    if kind == "oneOf":
        shapes = [{"kind": {"const": tag}, "n": inner()} for tag in ("cat", "car")]
        return {"oneOf": [{"type": "object", "properties": shape, "required": ["kind"]} for shape in shapes]}
    if kind == "ref":
        definition = inner()
        reference = {"$ref": f"#/$defs/D{len(definitions)}"}
        if not bounded:
            links = {"n": definition, "next": {"anyOf": [reference, {"type": "null"}]}}
            definition = {"type": "object", "properties": links, "required": ["n", "next"]}
        definitions[f"D{len(definitions)}"] = definition
        return reference
    return scalar(rng, bounded)


def random_schema(seed, bounded, of_object=False):
    """The values of a bounded schema have a greatest length."""
    rng, definitions = random.Random(seed), {}
    schema = (record if of_object or rng.random() < 0.7 else value)(rng, bounded, 3, definitions)
    return schema | ({"$defs": definitions} if definitions else {})

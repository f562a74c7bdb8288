"""Small data files in the formats of the public sets, written for these tests, and the manual's shuffle."""

import json
from pathlib import Path

MODELS = Path(__file__).resolve().parents[1] / "models"
GEMMA, DIFFUSION = MODELS / "tiny-gemma4", MODELS / "tiny-diffusion"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Norway": "Oslo", "Japan": "Tokyo", "Peru": "Lima"}
TEXTS = [
    f"The capital of {land} is {city}. Café number {i} opens at {i + 5} 🎨.\nIt is small."
    for i, (land, city) in enumerate(CAPITALS.items())
]

SAVED_FORMS = {
    "bom": lambda text: b"\xef\xbb\xbf" + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
    "blank-lines": lambda text: (text.replace("}\n", "}\n\n") + "\n\n").encode(),
}


def shuffled(count, seed):
    order, mask = list(range(count)), 2**32 - 1
    for i in range(count - 1, 0, -1):
        seed = (seed + 0x6D2B79F5) & mask
        t = (seed ^ seed >> 15) * (seed | 1) & mask
        t ^= (t + (t ^ t >> 7) * (t | 61)) & mask
        j = (t ^ t >> 14) * (i + 1) >> 32
        order[i], order[j] = order[j], order[i]
    return order


def pick(items, n, seed):
    return [items[i] for i in sorted(shuffled(len(items), seed)[:n])]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def mmlu_rows():
    rows = []
    for i, (land, city) in enumerate(CAPITALS.items()):
        cities = [other for other in CAPITALS.values() if other != city][:3]
        cities.insert(i % 4, city)
        question = f" What is the capital of {land}?\n"
        rows.append({"question": question, "subject": "world_capitals", "choices": cities, "answer": i % 4})
        sums = [str(i + 1 + k) for k in range(4)]
        rows.append({"question": f"What is {i + 1} plus 2?", "subject": "sums", "choices": sums, "answer": 2})
    return rows


def weather_question(i, city):
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}}
    function = {"name": "get_weather", "description": "Get the weather for a city."}
    function["parameters"] = {"type": "dict", "properties": properties, "required": ["city"]}
    question = f"What is the weather in {city} for the next 2 days?"
    return {"id": f"simple_{i}", "question": [[{"role": "user", "content": question}]], "function": [function]}


def write_tasks(folder):
    """The tiny models answer "3 plus 2 is 5.", "Hello! How can I help you today?" and so on, and call get_weather."""
    write_jsonl(folder / "mmlu_test.jsonl", mmlu_rows())
    write_jsonl(folder / "mmlu_dev.jsonl", mmlu_rows()[1:])
    sums = [
        {"question": f"What is {a} plus 2?", "answer": f"{a}+2=<<{a}+2={a + 2}>>{a + 2}\n#### {a + 2}"}
        for a in (3, 4, 5)
    ]
    write_jsonl(folder / "gsm8k.jsonl", sums)

    asked = [
        ("Hello", ["punctuation:no_comma", "startend:end_checker"], [{"keywords": None}, {"end_phrase": "today?"}]),
        ("What is 3 plus 2?", ["keywords:existence"], [{"keywords": ["5"]}]),
        (
            "What is the capital of France?",
            ["keywords:existence", "change_case:english_capital"],
            [{"keywords": ["paris"]}, {}],
        ),
        ("What is the capital of Italy?", ["startend:quotation"], [{}]),
    ]
    rows = [
        {"key": i, "prompt": p, "instruction_id_list": ids, "kwargs": kwargs}
        for i, (p, ids, kwargs) in enumerate(asked)
    ]
    write_jsonl(folder / "ifeval.jsonl", rows)

    write_jsonl(folder / "BFCL_v3_simple.json", [weather_question(i, "Madrid") for i in range(3)])
    truths = [
        {"get_weather": {"city": ["madrid"], "days": [2], "unit": ["", "C"]}},
        {"get_weather": {"city": ["Madrid"], "days": [3]}},
        {"get_forecast": {"city": ["Madrid"], "days": [2]}},
    ]
    answers = [{"id": f"simple_{i}", "ground_truth": [truth]} for i, truth in enumerate(truths)]
    write_jsonl(folder / "possible_answer" / "BFCL_v3_simple.json", answers[::-1])
    return folder

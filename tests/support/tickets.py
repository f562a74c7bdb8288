"""The support tickets that the tiny models were taught, and the questions about them."""

import random
import runpy

from support.serving import MODELS

TEXTS = runpy.run_path(str(MODELS / "recipe" / "texts.py"))


def questions(name):
    def wire(kind, text, _attribute, values):
        if kind == "yesno":
            return {"type": "noul", "instructions": text}
        return {"type": kind, "instructions": text, "criteria": values if kind == "score" else dict.fromkeys(values)}

    return {f"{name} {i}": wire(*question) for i, question in enumerate(TEXTS["QUESTION_SETS"][name])}


def ticket(seed):
    """Its text, and its facts."""
    rng = random.Random(seed)
    facts = {attribute: rng.choice(list(values)) for attribute, values in TEXTS["TICKET"].items()}
    sentences = [rng.choice(TEXTS["TICKET"][attribute][value]) for attribute, value in facts.items()]
    rng.shuffle(sentences)
    return " ".join(filter(None, sentences)), facts


def is_right(name, facts, reply):
    def right(answer, kind, _text, attribute, values):
        if kind == "yesno":
            return (answer["noul"] > 0.5) == (facts[attribute] == values)
        return facts[attribute] == (values[round(answer["score"])] if kind == "score" else answer["choice"])

    pairs = zip(reply["answers"].values(), TEXTS["QUESTION_SETS"][name], strict=True)
    return all(right(answer, *question) for answer, question in pairs)

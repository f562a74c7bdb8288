"""Text that is hard on a tokenizer: code, prose in many scripts, emoji, marks, digits and runs of white space."""

import random
import unicodedata
from functools import cache

from support.command import ROOT

PHRASES = [
    "The lighthouse keeper's log isn't finished; they'll say we've DON'T and I'M, 'tis o'clock.",
    "Größere Übungen für Straßenbäume, naïve façade, İstanbul ıslak, ΟΔΥΣΣΕΥΣ, ǅ ſ 'ſ ﬁne Å K",
    "灯塔看守人每天晚上记录天气，然后点亮灯。１２３、四五六！",
    "灯台守は毎晩、天気を記録してからランプをつけます。ｶﾀｶﾅ か\u3099",
    "등대지기는 매일 밤 날씨를 기록한다. \u1112\u1161\u11ab\u1100\u1173\u11af 가\u11a7",
    "Смотритель маяка записывает погоду. حارس المنارة يسجل الطقس ١٢٣. प्रकाशस्तंभ क़ १२३ ผู้ดูแลประภาคาร",
    "🎨 👩\u200d👩\u200d👧\u200d👦 👍🏽 🇯🇵 ❤\ufe0f 1\ufe0f\u20e3 🫠",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 q\u0334\u0301\u0316 \u0301alone ½ ² Ⅷ ▁ ▁▁x Ġ Ċ",
    "3.14159 1,000,000 2026-01-02T03:04:05Z 0xDEADBEEF 12345678901234567890 $5 #1 a1b22c333",
    "<bos> <|turn>user <turn|> <|im_start|> <|im_end|><|endoftext|> <|im_ <s> </s> <0x41> <unk> <mask>",
    "\0 \x01\x1b[0m \x1c\x1f\x7f \ufeff \ufffd \U0010ffff",
]
SPACES = [*" " * 8, *"\n\n\n\t\t\r\v\f\x85\xa0\u180e\u2003\u200b\u2028\u3000", "\r\n"]


@cache
def settled_characters():
    """Those of Unicode 3.2, on which the tables of every library agree."""
    characters = map(chr, range(0x30000))
    return [c for c in characters if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]


@cache
def mixed_text(size, seed=0):
    """At least `size` bytes of UTF-8."""
    rng = random.Random(seed)
    code = "".join(path.read_text(encoding="utf-8") for path in sorted((ROOT / "src" / "base").glob("*.[ch]")))

    def excerpt(text, longest):
        start = rng.randrange(len(text))
        return text[start : start + rng.randint(1, longest)]

    makers = [
        lambda: excerpt(code, 200),
        lambda: rng.choice(PHRASES),
        lambda: excerpt(rng.choice(PHRASES), 20),
        lambda: "".join(rng.choices(SPACES, k=rng.randint(1, 6))),
        lambda: rng.choice(" \n\t=a0é") * rng.choice([1, 2, 3, 5, 17, 31, 32, 33, 49, 130]),
        lambda: "".join(rng.choices(settled_characters(), k=rng.randint(1, 5))),
        lambda: "".join(chr(rng.randint(0x20, 0x52F)) for _ in range(rng.randint(1, 8))),
        lambda: "".join(chr(rng.randint(0x1F300, 0x1F64F)) for _ in range(rng.randint(1, 3))),
    ]
    pieces, total = ["A"], 0
    while total < size:
        pieces.append(rng.choice(makers)())
        total += len(pieces[-1].encode())
    return "".join(pieces)

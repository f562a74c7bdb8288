"""Requests that try to take a server's memory or its time. bench/fairness.py and the server's tests send them."""

import base64
import functools
import json
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
ENDLESS = {"prompt": "Hello", "ignore_eos": True}
BRIEF = {"max_tokens": 4, "max_denoising_steps": 1, "max_canvas_length": 4, "max_repairs": 0}
SENTENCE = "The baker walked to the mill, and a sailor cleaned the boat. "


class Hog(NamedTuple):
    path: str
    body: Callable[[], dict[str, object]]
    copies: int = 1
    needs: str = ""  # "images", or "autoregressive"


def white_png(side: int) -> bytes:
    """With transparency, so that it takes four bytes a pixel to decode, but one bit a pixel to make."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), (b"\0" + b"\xff" * (side // 8)) * side
    parts = [(b"IHDR", header), (b"tRNS", b"\0\0"), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def large_image() -> dict[str, object]:
    image = {"url": "data:image/png;base64," + base64.b64encode(white_png(8192)).decode()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What colour is this image?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "max_denoising_steps": 2}


def large_schema() -> dict[str, object]:
    fields = {
        f"field_{i:04}": {"enum": [f"{i:04} {word * 7}" for word in ["red ", "green ", "blue "]]} for i in range(3800)
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object", "properties": fields}}}
    messages = [{"role": "user", "content": "Hello"}]
    return {"messages": messages, "response_format": wanted, "n": 128, **BRIEF}


def long_instruction() -> dict[str, object]:
    return {"input": ["a"] * 2048, "instruction": SENTENCE * 3000}


MEMORY = {
    "echo": Hog(
        COMPLETIONS,
        lambda: {"prompt": "a 1 " * 2000, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1},
        needs="autoregressive",
    ),
    "schema": Hog(CHAT, large_schema),
    "images": Hog(CHAT, large_image, 6, "images"),
    "ignored member": Hog(COMPLETIONS, lambda: ENDLESS | {"ignored": [{}] * 990_000, "max_canvas_length": 8}, 6),
    "huge prompt": Hog(COMPLETIONS, lambda: {"prompt": "a" * 21_000_000}),
    "instruction": Hog(EMBEDDINGS, long_instruction, needs="autoregressive"),
}

TIME = {
    "16 choices": Hog(COMPLETIONS, lambda: ENDLESS | {"n": 16}),
    "a full queue": Hog(COMPLETIONS, lambda: ENDLESS | {"n": 90}, 3),
    "long prompts": Hog(COMPLETIONS, lambda: ENDLESS | {"prompt": [f"{i} {SENTENCE * 300}" for i in range(16)]}),
    "embeddings": Hog(EMBEDDINGS, lambda: {"input": [SENTENCE * 20] * 2048}, 4, "autoregressive"),
}


@functools.cache
def request_bytes(hog: Hog) -> bytes:
    body = json.dumps(hog.body(), separators=(",", ":")).encode()
    return f"POST {hog.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

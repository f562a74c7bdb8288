"""Decoding and resizing, against Pillow and transformers' processor."""

import io
import random
import resource
import struct
import subprocess
import zlib

import pytest
from PIL import Image, ImageChops, ImageOps

from support.pictures import saved, scene

SCENE = scene(53, 38)
KINDS = ["JPEG", "PNG", "WEBP", "GIF"]


@pytest.fixture
def convert(build_dir, tmp_path):
    """Gives each file's pixels, or why it was refused. The files' names say nothing of their formats."""

    def run(files, tokens=0, **options):
        paths = [tmp_path / f"{i}.txt" for i in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        command = [build_dir / "tests" / "dump_image", str(tokens), *paths]
        done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
        assert done.stderr == ""
        lines = zip(paths, done.stdout.splitlines(), strict=True)
        return [Image.open(f"{path}.ppm").copy() if line == "ok" else line for path, line in lines]

    return run


def as_viewed(file):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def distance(got, want):
    assert not isinstance(got, str), got
    assert got.size == want.size
    return max(high for _, high in ImageChops.difference(got, want).getextrema())


def with_alpha(mode):
    picture = SCENE.convert(mode)
    picture.putalpha(scene(53, 38, seed=1).convert("L"))
    return picture


def png_of(width, height, depth, colour_type, rows, interlaced=False):
    """Pillow cannot write these."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def interlaced_png():
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = [
        b"".join(bytes(SCENE.getpixel((x, y))) for x in range(left, 53, across))
        for left, top, across, down in passes
        for y in range(top, 38, down)
    ]
    return png_of(53, 38, 8, 2, rows, interlaced=True)


FILES = {
    "jpeg": lambda: saved(SCENE, "JPEG"),
    "jpeg progressive": lambda: saved(SCENE, "JPEG", progressive=True),
    "jpeg 4:4:4 with restarts": lambda: saved(SCENE, "JPEG", subsampling=0, restart_marker_blocks=2),
    "jpeg grey": lambda: saved(SCENE.convert("L"), "JPEG"),
    "jpeg cmyk": lambda: saved(Image.merge("CMYK", with_alpha("RGB").split()), "JPEG"),
    "jpeg with a video after it": lambda: saved(SCENE, "JPEG") + b"\0\0\0\x18ftypmp42\xff\xd8",
    "png": lambda: saved(SCENE),
    "png interlaced": interlaced_png,
    "png palette": lambda: saved(SCENE.quantize(13), bits=4),
    "png palette with transparency": lambda: saved(SCENE.quantize(40), transparency=bytes(range(0, 240, 6))),
    "png alpha": lambda: saved(with_alpha("RGB")),
    "png grey alpha": lambda: saved(with_alpha("L")),
    "png one bit": lambda: saved(SCENE.convert("1")),
    "png 16-bit": lambda: png_of(9, 4, 16, 2, [random.Random(y).randbytes(54) for y in range(4)]),
    "webp": lambda: saved(SCENE, "WEBP"),
    "webp lossless alpha": lambda: saved(with_alpha("RGB"), "WEBP", lossless=True),
    "webp animated": lambda: saved(SCENE, "WEBP", save_all=True, append_images=[scene(53, 38, 2)]),
    "gif": lambda: saved(SCENE, "GIF", interlace=False),
    "gif interlaced": lambda: saved(SCENE, "GIF", interlace=True),
    "gif transparent": lambda: saved(SCENE.quantize(8), "GIF", transparency=3),
    "gif animated": lambda: saved(SCENE, "GIF", save_all=True, append_images=[scene(53, 38, 2)], loop=0),
    "gif without a trailer": lambda: saved(SCENE, "GIF")[:-1],
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows(convert, name):
    file = FILES[name]()
    assert distance(convert([file])[0], as_viewed(file)) == 0


def test_16_bit_grey_keeps_its_high_bytes(convert):
    """Pillow clips these samples to 255, which turns nearly all of such a picture white."""
    (got,) = convert([png_of(3, 1, 16, 0, [struct.pack(">3H", 0x0180, 0x8000, 0xFFFF)])])
    assert got.tobytes() == bytes([1] * 3 + [128] * 3 + [255] * 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", ["<", ">"])
def test_exif_turns_it_upright(convert, kind, order):
    def exif(orientation):
        directory = struct.pack(order + "HIH HHIHH I", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
        return b"Exif\0\0" + (b"II" if order == "<" else b"MM") + directory

    files = [saved(SCENE, kind, exif=exif(orientation)) for orientation in range(10)]
    pictures = convert(files)
    assert [distance(got, as_viewed(file)) for got, file in zip(pictures, files, strict=True)] == [0] * 10
    assert len({picture.tobytes() for picture in pictures}) == 8


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_anywhere_is_refused(convert, kind):
    file = saved(scene(9, 7), kind)
    assert {line.lower() for line in convert([file[:end] for end in range(12, len(file) - 1)])} == {
        f"the {kind.lower()} file is cut short"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_pixels_or_a_reason(convert, kind):
    file, rng = saved(scene(20, 20), kind), random.Random(0)
    places = [*range(12, 60), *rng.sample(range(60, len(file)), 60), *range(len(file) - 20, len(file))]
    results = convert([file[:at] + bytes([file[at] ^ 0xFF]) + file[at + 1 :] for at in places])
    reasons = [result for result in results if isinstance(result, str)]
    assert reasons and all(reason.startswith("the ") for reason in reasons)


def test_too_many_pixels_are_refused_before_memory_is_taken(convert):
    jpeg, gif = saved(SCENE, "JPEG", progressive=True), saved(SCENE, "GIF")
    webp = saved(SCENE, "WEBP", save_all=True, append_images=[scene(53, 38, 2)])
    files = [
        png_of(16000, 16000, 8, 2, [b""]),
        jpeg.replace(struct.pack(">HH", 38, 53), struct.pack(">HH", 16000, 16000), 1),
        gif[:6] + struct.pack("<HH", 16000, 16000) + gif[10:],
        webp[:24] + (15999).to_bytes(3, "little") * 2 + webp[30:],
        png_of(8000, 8000, 8, 6, [b""])[:-12],
    ]
    *large, cut = convert(files, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20)))
    assert all(line.startswith("the image is 16000 x 16000; the limit is 67108864 pixels") for line in large)
    assert cut == "the PNG file is cut short"


def test_other_files_are_refused(convert):
    empty, *others = convert([b"", saved(SCENE, "BMP"), b"<svg/>", b"RIFF\4\0\0\0WAVE"])
    assert empty == "the image is empty"
    assert all("not JPEG, PNG, WebP or GIF" in line for line in others)


@pytest.mark.reference
@pytest.mark.parametrize("tokens", [70, 280])
def test_resizing_is_the_processors(convert, tokens):
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    sizes = [(1, 1), (64, 48), (480, 336), (960, 672), (1280, 720), (333, 1001), (800, 1600), (3000, 7), (5, 2000)]
    pictures = [scene(*size) for size in sizes]
    processor = Gemma4ImageProcessorPil(max_soft_tokens=tokens)
    for picture, got in zip(pictures, convert([saved(p, compress_level=0) for p in pictures], tokens), strict=True):
        batch = processor([picture], return_tensors="np")
        across, down = batch["image_position_ids"][0].max(axis=0) + 1
        patches = (batch["pixel_values"][0, : across * down] * 255).round().astype("uint8")
        rows = patches.reshape(down, across, 16, 16, 3).swapaxes(1, 2).reshape(down * 16, across * 16, 3)
        assert distance(got, Image.fromarray(rows)) == 0, picture.size

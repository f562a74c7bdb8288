"""Pictures to test with. Needs Pillow."""

import base64
import io
import random

from PIL import Image


def scene(width, height, seed=0):
    """Smooth colours with sharp noise in one corner, and no symmetry."""
    rng = random.Random(seed)
    picture = Image.frombytes("RGB", (7, 5), rng.randbytes(105)).resize((width, height), Image.Resampling.BILINEAR)
    corner = (width // 3 + 1, height // 2 + 1)
    picture.paste(Image.frombytes("RGB", corner, rng.randbytes(3 * corner[0] * corner[1])))
    return picture


def plain(colour, size=(64, 48)):
    return Image.new("RGB", size, colour)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def encoded(picture, kind="PNG"):
    return base64.b64encode(saved(picture, kind)).decode()


def data_url(picture, kind="PNG"):
    return f"data:image/{kind.lower()};base64,{encoded(picture, kind)}"

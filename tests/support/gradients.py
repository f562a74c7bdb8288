"""One training step's gradient from gesso."""

import json
import subprocess

import numpy as np

from support.adapters import floats_of, tensor_of, write_adapter
from support.tensors import read_tensors


def adapter_values(folder):
    return {name: floats_of(tensor) for name, tensor in read_tensors(folder).items()}


def gesso_gradients(build_dir, scratch, model, examples, device="cpu", precision="exact", **options):
    """Gives the loss and the last pass, and the gradients by tensor name."""
    job = {"model": str(model), "device": device, "precision": precision, "folder": str(scratch / "gradients")}
    (scratch / "job.json").write_text(json.dumps(job | {"examples": examples, "options": options}))
    done = subprocess.run(
        [build_dir / "tests" / "dump_gradients", scratch / "job.json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), adapter_values(scratch / "gradients")


def random_start(build_dir, scratch, model, scale, **options):
    """An adapter of the modules that the options choose, with a B that is not zero, so that A has a gradient too."""
    _, shapes = gesso_gradients(build_dir, scratch, model, [[{"ids": [5, 6, 7], "prompt": 1}]], **options)
    random = np.random.default_rng(7)
    spread = {name: len(t) ** -0.5 if name.endswith("_a") else 0.05 / scale for name, t in shapes.items()}
    tensors = {name: tensor_of(random.normal(0, spread[name], t.shape)) for name, t in shapes.items()}
    return write_adapter(scratch / "start", tensors, lora_parameters={"scale": scale})


def worst_error(got, want):
    """The largest error of any one tensor, relative to its norm."""
    assert got.keys() == want.keys() and any(t.any() for t in want.values())
    return max(
        np.linalg.norm(got[name] - t) / np.linalg.norm(t) if t.any() else abs(got[name]).max()
        for name, t in want.items()
    )


def whole_error(got, want):
    flat_got, flat_want = (np.concatenate([side[name].ravel() for name in want]) for side in (got, want))
    return np.linalg.norm(flat_got - flat_want) / np.linalg.norm(flat_want)

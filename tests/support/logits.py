"""gesso's logits, through tests/tools/dump_logits.c."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

DIVISOR = 0.8


def gesso_logits(build_dir, folder, prompt, canvas=None, **settings):
    """Every row of the prompt; or a plain pass over the canvas, then a self-conditioned one."""
    with tempfile.TemporaryDirectory() as scratch:
        job = {"model": str(folder), "device": "cpu", "prompt_ids": prompt, "file": f"{scratch}/logits.f32"}
        job |= {"canvas": canvas, "divisor": DIVISOR} if canvas else {"outputs": len(prompt)}
        Path(scratch, "job.json").write_text(json.dumps(job | settings))
        subprocess.run([build_dir / "tests" / "dump_logits", f"{scratch}/job.json"], check=True)
        rows = 2 * len(canvas or []) + (job | settings).get("outputs", 0)
        return np.fromfile(job["file"], np.float32).reshape(rows, -1)


def row_error(got, want, quantile=0.5):
    """The median over rows of the relative L2 error, or another quantile."""
    return float(np.quantile(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1), quantile))

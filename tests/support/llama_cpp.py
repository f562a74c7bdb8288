"""llama.cpp's own converter. LLAMA_CPP names a folder with its source, and llama-quantize is on the PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from support.command import ROOT
from support.gguf_files import MERGES, TOKENS

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
GEMMA_TOKENIZER = ROOT / "tests" / "models" / "tiny-gemma4"

needs_llama_cpp = pytest.mark.skipif(
    not (SOURCE / "convert_hf_to_gguf.py").exists() or not shutil.which("llama-quantize"),
    reason="needs LLAMA_CPP and llama-quantize",
)

# The converter knows a pre-tokenizer by the ids that it gives, so it has to be told that of the made-up vocabulary.
CONVERT = """
import json, runpy, sys
source, jobs = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder, file, kind, *flags in json.loads(jobs):
    sys.argv[1:] = [folder, "--outfile", file, "--outtype", kind, *flags]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(jobs):
    """Each job is a folder, the file to write, its type, and any flags. They share one process, which starts slowly."""
    subprocess.run([sys.executable, "-c", CONVERT, SOURCE, json.dumps(list(jobs), default=str)], check=True)


def save(model, family, folder, tokens=TOKENS):
    """With a tokenizer that the converter takes for this family."""
    model.save_pretrained(folder)
    if "gemma" in family:
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            shutil.copy(GEMMA_TOKENIZER / name, folder)
        return
    words = tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [tuple(m.split()) for m in MERGES])
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    kind = "GPT2Tokenizer" if "phi" in family else "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))

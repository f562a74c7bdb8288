"""`gesso ls` and `gesso fit`."""

import json
import shutil
import sqlite3

import pytest

from support.command import ROOT
from support.hub import REPO, contents

CPU = ["--device", "cpu", "--json"]


def fit(gesso, *arguments):
    return gesso.run("fit", *arguments, *CPU).json


def test_the_cache_follows_its_formula_and_the_context_is_the_longest_that_fits(gesso, models_dir):
    folder = models_dir / "tiny-gemma4"
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    full_heads = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else config["num_key_value_heads"]
    row_bytes = {
        "sliding_attention": 2 * config["num_key_value_heads"] * config["head_dim"] * 2 * config["sliding_window"],
        "full_attention": 2 * full_heads * config["global_head_dim"] * 2 * 1000,
    }
    result = fit(gesso, folder, "--context", 1000)
    report = result["report"]
    assert report["kv_bytes"] == sum(row_bytes[kind] for kind in config["layer_types"])
    assert report["total_bytes"] == report["weights_bytes"] + report["kv_bytes"] + report["transient_bytes"]
    assert report["usable_bytes"] == pytest.approx(0.75 * result["machine"]["ram_bytes"])
    assert report["fits"] and report["max_safe_context"] == config["max_position_embeddings"]

    # The cache grows by pages of 64 positions.
    tight = fit(gesso, folder, "--context", 1025, "--memory-budget", report["total_bytes"])["report"]
    assert not tight["fits"] and tight["max_safe_context"] == 1024
    assert gesso.run("fit", folder, "--memory-budget", "1M", "--device", "cpu").out.startswith("Does not fit cpu")


def test_speed_is_bandwidth_over_the_bytes_of_a_token(gesso):
    result = fit(gesso, "--synthetic", ROOT / "bench/geometry/qwen3-0.6b-4bit.json", "--context", 4096)
    report = result["report"]
    assert report["kv_bytes"] == 28 * 2 * 8 * 128 * 2 * 4096
    per_token = report["weights_bytes"] + report["kv_bytes"]
    assert report["predicted_decode_tps"] == pytest.approx(0.82e9 * result["machine"]["bandwidth_gbs"] / per_token)


def test_a_model_that_is_not_downloaded_is_fitted_from_its_headers(gesso, hub, cache, models_dir, tmp_path):
    folder = models_dir / "tiny-diffusion-4bit"
    hub.files = contents(folder)
    (scratch := tmp_path / "scratch").mkdir()
    gesso.env["TMPDIR"] = str(scratch)
    assert fit(gesso, REPO)["report"] == fit(gesso, folder)["report"]
    assert hub.store.requests and all(request.headers["Range"][-1] != "-" for request in hub.store.requests)
    assert not cache.exists() and list(scratch.iterdir()) == []

    hub.files = {name: b"no header" * 9 if name.endswith("safetensors") else data for name, data in hub.files.items()}
    assert "not a safetensors file" in gesso.fails("fit", REPO)


def test_the_latest_recorded_speed_is_shown(gesso, models_dir, tmp_path):
    folder = (models_dir / "tiny-gemma4").resolve()
    (tmp_path / "home").mkdir()
    with sqlite3.connect(tmp_path / "home" / "gesso.db") as store:
        store.executescript((ROOT / "tests/workbench/store/version-1.sql").read_text())
        store.executescript("PRAGMA application_id = 1735619439; PRAGMA user_version = 1")
        runs = [(1, str(folder), 10), (2, str(folder), 20), (3, "/another", 30)]
        store.executemany("INSERT INTO runs (ts, model_path, decode_tps) VALUES (?, ?, ?)", runs)
    result = fit(gesso, folder)
    assert (result["measured_decode_tps"], result["measured_at"]) == (20, 2)


def test_ls(gesso, cache, models_dir):
    assert gesso.run("ls").out == ""
    for name in ["good", "odd", "partial"]:
        snapshot = cache / f"models--a--{name}" / "snapshots" / ("0" * 40)  # with no ref, the newest stands
        shutil.copytree(models_dir / "tiny-diffusion-4bit", snapshot, copy_function=shutil.copyfile)
        weights = list(snapshot.glob("*.safetensors"))
        size = sum(file.stat().st_size for file in weights)
        if name == "odd":
            (snapshot / "config.json").write_text('{"model_type": "made_up"}')
        if name == "partial":
            weights[0].unlink()

    good, odd = gesso.run("ls", *CPU).json["models"]
    wanted = {"repo_id": "a/good", "model_type": "diffusion_gemma", "size_bytes": size, "quant_bits": 4}
    assert good.items() >= (wanted | {"supported": True, "serving": False}).items() and good["assessment"]["fits"]
    assert (odd["supported"], odd["assessment"]) == (False, None) and "made_up" in odd["unsupported_reason"]
    heading, row = gesso.run("ls", "ODD").out.splitlines()
    assert heading.split()[0] == "MODEL" and row.split()[:2] == ["a/odd", "made_up"] and row.endswith("unsupported")

"""Checks the CUDA kernels, then profiles and times the published geometries on a GPU. The weights are synthetic.

    python3 bench/gpu.py [--build build] [--baseline BUILD] [--output figures.json] [check] [profile] [workloads]

With no part named, all three run, in about four minutes. The bf16 workload needs 52 GB on the GPU, and there are
21 GB of temporary files. With --baseline, the workloads that the last release can run also run in that build, in turns.
The two builds make different weights for Qwen3-8B, and a GPU at its power limit is slower on some values than on
others, so both run one checkpoint of it.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

GEOMETRY = Path(__file__).resolve().parent / "geometry"
FOUR_BIT, BF16, QWEN = (
    GEOMETRY / f"{name}.json" for name in ("diffusiongemma-26b-4bit", "diffusiongemma-26b-bf16", "qwen3-8b-4bit")
)
OPERATIONS = "linear rows attention moe head logprobs sampling vision lora features invariance"
SKEWED = ["--prompt-tokens", "4096", "--experts-touched", "84"]
INT8 = ["--activations", "int8"]
EIGHT = ["--batch", "8", "--rounds", "1"]
LONG = ["--prompt-tokens", "32000", "--rounds", "1"]
SHORT = ["--prompt-tokens", "512"]

PROFILES = {
    "even": [str(FOUR_BIT)],
    "skewed": [str(FOUR_BIT), "prompt=4096", "experts=84"],
    "8 requests": [str(FOUR_BIT), "batch=8"],
    "8 requests, peaked": [str(FOUR_BIT), "batch=8", "peaked=1"],
    "8 requests, peaked, int8": [str(FOUR_BIT), "batch=8", "peaked=1", "int8=1"],
    "qwen3-8b": [str(QWEN), "prompt=512"],
}
WORKLOADS: dict[str, tuple[Path, list[str]]] = {
    "even": (FOUR_BIT, []),
    "even, temperature 1": (FOUR_BIT, ["--temperature", "1"]),
    "even, sm80": (FOUR_BIT, ["--kernels", "sm80"]),
    "skewed": (FOUR_BIT, SKEWED),
    "skewed, temperature 1": (FOUR_BIT, [*SKEWED, "--temperature", "1"]),
    "skewed, peaked": (FOUR_BIT, [*SKEWED, "--peaked"]),
    "skewed, peaked, int8": (FOUR_BIT, [*SKEWED, "--peaked", *INT8]),
    "skewed, deterministic": (FOUR_BIT, [*SKEWED, "--deterministic"]),
    "even, 8-bit KV cache": (FOUR_BIT, ["--kv-bits", "8"]),
    "skewed, sm80": (FOUR_BIT, [*SKEWED, "--kernels", "sm80"]),
    "skewed, sm86": (FOUR_BIT, [*SKEWED, "--kernels", "sm86"]),
    "bf16, even": (BF16, []),
    "NVFP4, skewed": (GEOMETRY / "diffusiongemma-26b-nvfp4.json", SKEWED),
    "FP8, skewed": (GEOMETRY / "diffusiongemma-26b-fp8.json", SKEWED),
    "64-token canvas": (FOUR_BIT, ["--tokens", "64", "--prompt-tokens", "256", "--experts-touched", "84"]),
    "32768-token prompt": (FOUR_BIT, ["--prompt-tokens", "32768", "--rounds", "2"]),
    "8 requests": (FOUR_BIT, EIGHT),
    "8 requests, temperature 1": (FOUR_BIT, [*EIGHT, "--temperature", "1"]),
    "8 requests, peaked": (FOUR_BIT, [*EIGHT, "--peaked"]),
    "8 requests, peaked, int8": (FOUR_BIT, [*EIGHT, "--peaked", *INT8]),
    "8 requests, deterministic": (FOUR_BIT, [*EIGHT, "--deterministic"]),
    "context of 8192": (FOUR_BIT, ["--context", "8192", "--prompt-tokens", "7680", "--rounds", "1"]),
    "qwen3-8b": (QWEN, SHORT),
    "qwen3-8b, temperature 1": (QWEN, [*SHORT, "--temperature", "1"]),
    "qwen3-8b, deterministic": (QWEN, [*SHORT, "--deterministic"]),
    **{f"qwen3-8b, {n} requests": (QWEN, [*SHORT, "--batch", str(n), "--rounds", "2"]) for n in (8, 32, 64)},
    "qwen3-8b, 32 requests, deterministic": (QWEN, [*SHORT, "--batch", "32", "--rounds", "2", "--deterministic"]),
    "qwen3-8b, prompt of 4096": (QWEN, ["--prompt-tokens", "4096"]),
    "qwen3-8b, prompt of 4096, deterministic": (QWEN, ["--prompt-tokens", "4096", "--deterministic"]),
    "qwen3-8b, prompt of 32000": (QWEN, LONG),
    "qwen3-8b, prompt of 32000, deterministic": (QWEN, [*LONG, "--deterministic"]),
}
NEWER_FLAGS = {"--peaked", "--deterministic", "sm86"}
SHOWN = ["step_ms", "tokens_per_s", "decode_tokens_per_s", "prefill_tokens_per_s", "experts_touched", "load_s"]


def check(build: Path) -> None:
    tests = [subprocess.Popen([build / "tests" / f"backend_{name}", "cuda"]) for name in OPERATIONS.split()]
    if any([test.wait() for test in tests]):
        raise SystemExit("a kernel test failed or was skipped, so no figure would count")


def profile(build: Path) -> None:
    for name, settings in PROFILES.items():
        print(f"\n{name}:", flush=True)
        subprocess.run([str(build / "bench" / "profile_pass"), *settings], check=True)


def bench(build: Path, name: str, arguments: list[str]) -> dict[str, Any]:
    command = [str(build / "gesso"), "bench", "--device", "cuda", "--json", "--no-record", *arguments]
    report: dict[str, Any] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = "  ".join(f"{key} {report[key]:.2f}" for key in SHOWN if key in report)
    print(f"{name:42}{figures}  peak_gb {report['peak_bytes'] / 1e9:.2f}", flush=True)
    return report


def synthesize(build: Path, config: Path, folder: Path) -> str:
    subprocess.run([build / "gesso", "synth", config, "--output", folder / config.stem], check=True)
    return str(folder / config.stem)


def workloads(build: Path, baseline: Path | None, folder: Path) -> dict[str, Any]:
    reports, qwen = {}, synthesize(build, QWEN, folder)
    for name, (config, flags) in WORKLOADS.items():
        arguments = [qwen, *flags] if config == QWEN else ["--synthetic", str(config), *flags]
        reports[name] = bench(build, name, arguments)
        if baseline and NEWER_FLAGS.isdisjoint(flags):
            reports[name]["baseline"] = bench(baseline, "    the baseline", arguments)
    from_files = [synthesize(build, FOUR_BIT, folder), "--rounds", "1"]
    bench(build, "from files, unrecorded", from_files)  # the first reading of new files is slower, in either build
    reports["from files"] = bench(build, "from files", from_files)
    if baseline:
        reports["from files"]["baseline"] = bench(baseline, "    the baseline", from_files)
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--baseline", type=Path, help="a build of the last release")
    parser.add_argument("--output", type=Path, help="where to save the workloads' reports")
    args = parser.parse_args()
    known = ["check", "profile", "workloads"]
    parts = args.parts or known
    if not set(parts) <= set(known):
        parser.error(f"a part is one of {', '.join(known)}")
    if "check" in parts:
        check(args.build)
    if "profile" in parts:
        profile(args.build)
    if "workloads" in parts:
        with tempfile.TemporaryDirectory() as folder:
            reports = workloads(args.build, args.baseline, Path(folder))
        if args.output:
            args.output.write_text(json.dumps(reports, indent=1) + "\n")


if __name__ == "__main__":
    main()

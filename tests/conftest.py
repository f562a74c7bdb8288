"""Fixtures for all the Python tests. They run the programs in $GESSO_BUILD, by default build/."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from support.command import ROOT, Gesso
from support.hub import Hub


def pytest_runtest_setup(item):
    if item.get_closest_marker("reference") and not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        pytest.skip("needs torch and transformers: run `make test-reference`")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps every test out of the user's own store, and away from the models of their Ollama."""
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))
    os.environ["GESSO_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def build_dir():
    folder = ROOT / os.environ.get("GESSO_BUILD", "build")
    assert (folder / "gesso").exists(), f"{folder} holds no gesso: run `make tests`"
    return folder


@pytest.fixture(scope="session")
def models_dir():
    """The tiny models, and their reference outputs in expected/."""
    return ROOT / "tests" / "models"


@pytest.fixture
def gesso(build_dir, tmp_path):
    """The command, offline and with an empty cache and store, whatever the user's own settings are."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "GESSO_HOME": str(tmp_path / "home")}
    env["HOME"] = str(tmp_path / "empty-home")  # away from the user's LM Studio
    return Gesso(build_dir / "gesso", env)


@pytest.fixture
def gpu(build_dir, gesso, tmp_path):
    """A program that finds tests/faults/failing_gpu.c in place of the driver and of the plug-in."""
    for name in ["libcuda.so.1", "libgesso-cuda.so"]:
        (tmp_path / name).symlink_to(build_dir / "tests/libfailing_gpu.so")
    env = {"LD_LIBRARY_PATH": str(tmp_path), "GPU_FULL": str(tmp_path / "full"), "GPU_LOST": str(tmp_path / "lost")}
    return Gesso(shutil.copy(build_dir / "gesso", tmp_path), gesso.env | env)


@pytest.fixture
def hub(gesso):
    """An empty stand-in for the Hub, which `gesso` then calls."""
    hub = Hub({})
    gesso.env |= hub.env
    yield hub
    hub.close()


@pytest.fixture
def cache(gesso):
    """The Hugging Face cache of `gesso`."""
    return Path(gesso.env["HF_HOME"]) / "hub"


@pytest.fixture(scope="session")
def online_gesso(build_dir):
    """The command with the real Hub, and a cache inside the build folder."""
    return Gesso(build_dir / "gesso", dict(os.environ, HF_HUB_CACHE=str(build_dir / "hub-cache")))


@pytest.fixture(scope="session")
def hub_model(online_gesso):
    """Fetches a model with `gesso get` and gives its folder. Skips the test if the Hub does not supply it."""

    def fetch(repo):
        result = online_gesso.run("get", repo, "--json", status=None, timeout=1800)
        result.skip_if_hub_is_unavailable()
        return Path(result.json["path"])

    return fetch


@pytest.fixture(params=["sm90", "sm80"])
def gpu_kernels(request):
    """Each set of CUDA kernels that this machine can run."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if request.param == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def smollm2_4bit(gesso, request, tmp_path):
    """GESSO_SMOLLM2_4BIT names one that is converted already, for a machine that cannot reach the Hub."""
    if folder := os.environ.get("GESSO_SMOLLM2_4BIT"):
        return folder
    source = request.getfixturevalue("hub_model")("HuggingFaceTB/SmolLM2-135M-Instruct")
    gesso.run("convert", source, "--output", tmp_path / "4bit", "--bits", 4, timeout=1200)
    return tmp_path / "4bit"

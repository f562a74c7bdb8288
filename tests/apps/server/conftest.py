"""Servers that several tests share. A test that counts things, or needs flags, starts its own."""

import pytest

from support.serving import Server, recorded_cases


@pytest.fixture(scope="session")
def gemma():
    with Server(
        "tiny-gemma4", "--model-name", "tiny/model", "--temp", 0, "--context", 8192, "--pooling", "last"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def diffusion():
    with Server("tiny-diffusion", "--model-name", "tiny/model", "--context", 8192) as server:
        yield server


@pytest.fixture(params=["tiny-diffusion", "tiny-gemma4"])
def model(request):
    return request.param


@pytest.fixture
def server(request, model):
    return request.getfixturevalue("gemma" if model == "tiny-gemma4" else "diffusion")


@pytest.fixture
def cases(model):
    return recorded_cases(model)

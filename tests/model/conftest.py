import pytest


@pytest.fixture(params=["sm90", "sm80"])
def card_kernels(request):
    """Each set of CUDA kernels that this machine can run."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card")
    if request.param == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    return request.param

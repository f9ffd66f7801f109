import pytest


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """A runner is another process, which the emulator does not reach."""
    return request.param

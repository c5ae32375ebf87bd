import pytest

# One entry for each back end that the harness compares with the reference.
TUNED_DEVICES = ["cpu"]


@pytest.fixture(params=TUNED_DEVICES)
def tuned_device(request):
    return request.param

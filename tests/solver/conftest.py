import pytest

from tests.support.training import small_project


@pytest.fixture
def project(workdir):
    """net.prototxt, with its training and test data, in the working directory."""
    small_project()

from importlib.util import find_spec

import pytest

from tests.support.training import Job, find_mpiexec


@pytest.fixture
def launch(require, workdir):
    """`launch(2, words)` is a `Job` of two MPI ranks."""
    mpiexec = find_mpiexec()
    require(mpiexec and find_spec("mpi4py"), "no MPI: pip install mpi4py mpich")
    return lambda count, words, **options: Job([mpiexec, "-n", str(count), *words], **options)

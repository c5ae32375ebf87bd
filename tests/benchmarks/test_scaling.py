import re

import pytest

from benchmarks import scaling
from tests.support.training import find_mpiexec


def test_the_estimate_is_that_of_a_ring():
    # Each of four nodes sends one and a half times 125 MB, which takes 1.5 s at a gigabit.
    assert scaling.estimated_efficiency(0.5, 125_000_000, 1, 4) == pytest.approx(0.25)
    assert scaling.estimated_efficiency(0.5, 125_000_000, 1, 1) == 1


def test_the_command(require, capsys):
    require(find_mpiexec(), "no MPI: pip install mpi4py mpich")
    assert scaling.main(["--net=lenet", "--batch=2", "--steps=1", "--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\| One rank \|.*\| 100 \|", printed)
    assert "| Two ranks |" in printed and "and 1.73 MB" in printed

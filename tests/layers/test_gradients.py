import pytest

from recaffe.graph import functions as fn
from recaffe.layers import layer_types
from recaffe.layers.base import BlobLayer
from tests.layers.gradient_cases import all_cases
from tests.support.layers import Case, check_gradients


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_backward_matches_finite_differences(device, case):
    check_gradients(case)


def test_every_differentiable_layer_has_a_case():
    differentiable = {
        name
        for name, layer in layer_types().items()
        if layer.differentiable_bottoms
        and layer.bottom_count[1]
        and layer.top_count[1]
        and not issubclass(layer, BlobLayer)
    }
    missing = differentiable - {case.type for case in all_cases()}
    assert not missing, "add a case for each to tests/layers/gradient_cases"


def test_the_check_notices_a_gradient_that_is_one_percent_off(monkeypatch):
    def activate(self, x):
        return fn.with_gradient(x, [x], lambda g: [g * 1.01])

    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    monkeypatch.setattr(layer_types()["TanH"], "activate", activate)
    with pytest.raises(AssertionError, match="the gradient of x0"):
        check_gradients(Case("TanH"))

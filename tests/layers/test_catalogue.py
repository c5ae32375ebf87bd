from tests.layers import catalogue


def test_the_page_of_layers_is_current():
    current = catalogue.PAGE.read_text("utf-8") == catalogue.page()
    assert current, "run python -m tests.layers.catalogue"


def test_bvlcs_layers_are_those_of_its_release_and_of_master(oracle):
    released = set(oracle.script("result = list(caffe.layer_type_list())"))
    assert released | {"Clip", "Swish"} == catalogue.BVLC

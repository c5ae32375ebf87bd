# One entry for each back end that the harness compares with the reference.
TUNED_DEVICES = ["cpu", "opencl:0"]


def pytest_generate_tests(metafunc):
    if "tuned_device" in metafunc.fixturenames:
        metafunc.parametrize("tuned_device", metafunc.config.getoption("--device") or TUNED_DEVICES)

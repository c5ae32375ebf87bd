"""Our numbers for cuDNN's and cuBLAS's names, against the headers that come with them."""

import importlib.metadata
import re
import shutil
import subprocess

import pytest

from recaffe.backends.cuda import cublas, cudnn_api


def test_constants_are_those_of_the_headers():
    try:
        names = "nvidia-cudnn-cu13", "nvidia-cublas", "nvidia-cuda-runtime"
        files = [file for name in names for file in importlib.metadata.files(name)]
    except importlib.metadata.PackageNotFoundError as error:
        pytest.skip(f"its headers are needed: {error}")
    if not shutil.which("g++"):
        pytest.skip("g++ is needed")
    headers = "cudnn_graph.h", "cublas_api.h", "cublasLt.h", "library_types.h"
    text = "".join(file.read_text() for name in headers for file in files if file.name == name)
    enumerations = re.findall(
        r"typedef enum\b[^;{]*\{.*?\}", re.sub(r"(?s)/\*.*?\*/", "", text), re.S
    )
    ours = {
        **cublas.Value.__members__,
        **{f"CUDNN_{name}": value for name, value in cudnn_api.Value.__members__.items()},
        **{f"CUDNN_TYPE_{name}": value for name, value in cudnn_api.Type.__members__.items()},
        **{f"CUDNN_BACKEND_{name}_DESCRIPTOR": n for name, n in cudnn_api.KINDS.items()},
        **{f"CUDNN_ATTR_{name}": n for name, (n, _) in cudnn_api.ATTRIBUTES.items()},
    }
    lines = ["#define CUDNN_DEPRECATED_ENUM"]
    lines += [f"{body} type{number};" for number, body in enumerate(enumerations)]
    lines += [f"static_assert({name} == {int(value)});" for name, value in ours.items()]
    command = ["g++", "-fsyntax-only", "-w", "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert not result.returncode, result.stderr

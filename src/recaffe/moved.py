"""Forwarding the module names of version 0.1, which did not say which of them were public."""

from __future__ import annotations

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# From one package to another, under the same names.
_REGROUPED = {
    ("cli", "cli.caffe"): (
        "train test time device_query parse_log convert_imageset convert_annoset "
        "convert_mnist_data convert_mnist_siamese_data convert_cifar_data "
        "compute_image_mean classification extract_features draw_net "
        "upgrade_net_proto_binary upgrade_net_proto_text upgrade_solver_proto_text "
        "upgrading get_image_size "
    ),
    ("cli", "cli.commands"): (
        "demo deploy classify quantize tune summary view optimize export detect plot "
        "finetune evaluate import self_check "
    ),
    ("cli", "cli.shared"): "devices models model_files images conversion",
    ("formats", "formats.caffe"): (
        "schema binary blobs custom_blocks drawing extensions hdf5 prototxt "
        "solver_state syntax upgrade weights wire "
    ),
    ("formats", "formats.datasets"): "annotations idx lists",
    ("formats", "data"): "datum",
    ("formats", "vision"): "resize",
    ("formats", "formats.darknet"): "yolo_head",
    ("data", "vision"): "interpolation distortion",
    ("layers.detection", "vision"): "boxes yolo_boxes",
    ("backends.cpu.codegen", "codegen"): "access builder jit target",
    ("backends.cpu.codegen", "backends.cpu.kernels"): "scalars",
    ("api", "runtime"): "model deploy",
    ("api", "workflows"): "training",
    ("net", "net.wiring"): "build loading trace",
    ("net", "net.blobs"): "blob",
    ("net", "net.plans"): ("cache canvas enlarge plan planner runner segment debug "),
    ("net", "convert.quantize"): "histogram observer",
    ("inspection", "runtime"): "inputs",
}
_MOVED = {
    "formats.windows": "formats.datasets.window_file",
    "formats.images": "vision.decode",
    "formats.models": "formats.readers",
    "data.windows": "data.window_crops",
    "layers.detection.coding": "vision.box_coding",
    "layers.window": "layers.kernel_geometry",
    "layers.data.windows": "layers.data.window_data",
    "detection.native": "codegen.routines",
    "backends.cache": "cache",
    "backends.cpu.quantize": "graph.passes.quantize",
    "backends.reference.windows": "backends.reference.spatial",
    "export.onnx.windows": "convert.to_onnx.spatial",
    "export.onnx": "convert.to_onnx",
    "export": "convert",
    "net.memory": "net.plans.footprint",
    "cli.training_bar": "workflows.training_bar",
    "cli.progress": "progress",
    "inspection.problems": "inspection.diagnostics",
    "api": "runtime",
    "backends.cpu.codegen": "codegen",
} | {
    f"{old}.{name}": f"{new}.{name}"
    for (old, new), names in _REGROUPED.items()
    for name in names.split()
}


def new_name(module: str) -> str | None:
    """Where a module of 0.1 is now, if it or a package above it has moved."""
    package, _, name = module.partition(".")
    while package == "recaffe" and name:
        if name in _MOVED:
            return module.replace(f"recaffe.{name}", f"recaffe.{_MOVED[name]}", 1)
        name = name.rpartition(".")[0]
    return None


class _Forwarder:
    """A finder and loader that gives the very module that now has the old one's job."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old, new = module.__name__, str(new_name(module.__name__))
        warnings.warn(f"{old} is now {new}", DeprecationWarning, stacklevel=2)
        sys.modules[old] = importlib.import_module(new)

    def get_code(self, name: str) -> CodeType:
        """Code that runs the new module, for `python -m` with an old name."""
        return compile(
            f"import runpy; runpy.run_module({new_name(name)!r}, None, '__main__', True)",
            name,
            "exec",
        )


def install() -> None:
    # First, or a moved package's modules would be found by its path and run a second time.
    sys.meta_path.insert(0, _Forwarder())

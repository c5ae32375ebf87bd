"""The OpenCL back end: a device, and the compiler that targets it."""

from recaffe.backends.base import Compiler, Options
from recaffe.backends.opencl.compiler import OpenClCompiler
from recaffe.backends.opencl.device import OpenClDevice


class OpenClBackend(OpenClDevice):
    def compiler(self, options: Options) -> Compiler:
        self._check_process()
        return OpenClCompiler(self, options)

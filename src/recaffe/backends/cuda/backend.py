"""The CUDA back end: a device, and the compiler that targets it."""

from recaffe.backends.base import Compiler, Options
from recaffe.backends.cuda.compiler import CudaCompiler
from recaffe.backends.cuda.device import CudaDevice


class CudaBackend(CudaDevice):
    def compiler(self, options: Options) -> Compiler:
        return CudaCompiler(self, options)

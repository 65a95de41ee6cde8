"""cublasGemmEx through ctypes.

CuPy refuses its own cuBLAS calls during graph capture, and has no bfloat16 product with a float32 result.
"""

import ctypes
from dataclasses import dataclass

from rnnlm.errors import RnnlmError

_FLOAT32, _BFLOAT16 = 0, 14  # cudaDataType
_COMPUTE_FLOAT32, _COMPUTE_FLOAT32_PEDANTIC = 68, 69  # the latter cannot be turned into TF32 from outside
_DEFAULT_ALGORITHM = -1
_OUT_OF_MEMORY = 3


@dataclass(frozen=True)
class Factor:
    address: int
    pitch: int
    transposed: bool
    bfloat16: bool


@dataclass(frozen=True)
class Gemm:
    """out[rows, columns] (+)= a[rows, depth] @ b[depth, columns], all stored by rows."""

    out: Factor
    a: Factor
    b: Factor
    rows: int
    columns: int
    depth: int
    accumulate: bool


class Cublas:
    def __init__(self) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = ctypes.c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        version = ctypes.c_int()
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self.version = version.value

    def enqueue(self, gemm: Gemm, stream: int, workspace: int, workspace_bytes: int) -> None:
        pointer = ctypes.c_void_p
        self._call("cublasSetStream_v2", self._handle, pointer(stream))
        self._call(
            "cublasSetWorkspace_v2", self._handle, pointer(workspace), ctypes.c_size_t(workspace_bytes)
        )
        kind, out_kind = (_BFLOAT16 if x.bfloat16 else _FLOAT32 for x in (gemm.a, gemm.out))
        # cuBLAS stores by columns, so it is asked for the transpose: b.T @ a.T.
        self._call(
            "cublasGemmEx",
            self._handle,
            *(int(gemm.b.transposed), int(gemm.a.transposed), gemm.columns, gemm.rows, gemm.depth),
            ctypes.byref(ctypes.c_float(1)),
            *(pointer(gemm.b.address), kind, gemm.b.pitch, pointer(gemm.a.address), kind, gemm.a.pitch),
            ctypes.byref(ctypes.c_float(gemm.accumulate)),
            *(pointer(gemm.out.address), out_kind, gemm.out.pitch),
            _COMPUTE_FLOAT32 if gemm.a.bfloat16 else _COMPUTE_FLOAT32_PEDANTIC,
            _DEFAULT_ALGORITHM,
        )

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory: free it of other jobs, or use device = 'cpu'")
        if status:
            raise RnnlmError(f"{function} failed with status {status}: use device = 'cpu', and report this")

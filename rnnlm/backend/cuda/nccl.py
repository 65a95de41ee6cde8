"""Adding up gradients over several GPUs, one to a rank."""

from collections.abc import Callable
from typing import Any

from rnnlm.backend.program import Array
from rnnlm.errors import RnnlmError


def summing_over_ranks(rank: int, size: int, broadcast: Callable[[Any], Any]) -> Callable[[Array], None]:
    """Return an in-place sum of a float32 array, on the current stream. `broadcast` sends rank 0's value."""
    import cupy

    try:
        from cupy.cuda import nccl

        ranks = nccl.NcclCommunicator(size, broadcast(nccl.get_unique_id() if rank == 0 else None), rank)
    except (ImportError, AttributeError, RuntimeError) as error:
        raise RnnlmError(
            f"NCCL did not start ({error}): give each rank a GPU of its own, and install NCCL "
            f"(pip install nvidia-nccl-cu{cupy.cuda.runtime.runtimeGetVersion() // 1000})"
        ) from error

    def add_up(array: Array) -> None:
        address, stream = array.data.ptr, cupy.cuda.get_current_stream().ptr
        ranks.allReduce(address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)

    return add_up

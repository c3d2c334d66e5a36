"""The few changes to vLLM and Triton that a platform plug-in has no hook for.

None touches the server, the scheduler or the KV manager.
"""

import functools
import os


def before_start():
    """Makes a forked server cheaper. A server is right without these."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.model_executor.models import registry

    # Each of several ranks would spin for a second after a step, on a core of its own.
    SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0)
    # vLLM would import itself again to inspect a model's class, so as not to initialise CUDA.
    registry._run_in_subprocess = lambda function: function()


def before_first_step():
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
    from vllm.model_executor.layers.mamba.ops import ssd_combined

    from tests.support.vllm.cpu.kernels.mamba import export_checkpoints, scan_chunks

    MambaPrefillCheckpointExporter.export = export_checkpoints
    ssd_combined._mamba_chunk_scan_combined_fwd = scan_chunks
    if os.environ.get("TRITON_INTERPRET"):
        _type_comparisons_as_booleans()


@functools.cache
def _type_comparisons_as_booleans():
    """Triton's interpreter gives a comparison its operands' type, and then refuses it as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder

    compute = InterpreterBuilder.binary_op

    def binary_op(*arguments):
        result = compute(*arguments)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    InterpreterBuilder.binary_op = binary_op

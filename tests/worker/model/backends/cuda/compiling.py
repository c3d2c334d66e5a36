"""Compiles, for a card that is not here, the kernels that the backend launches."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature


@contextlib.contextmanager
def compiling(capability):
    """A launch compiles its kernel and runs nothing. Yields a list of the distinct kernels."""
    target, compiled, seen = GPUTarget("cuda", capability, 32), [], set()
    backend = make_backend(target)

    def run(kernel, *args, grid, warmup, **settings):
        # Triton's own binder, so that arguments are specialized as in a real launch.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **settings)
        if (key := (kernel.__name__, str(specialization), str(options))) in seen:
            return
        seen.add(key)
        options, *source = kernel._pack_args(backend, settings, bound, specialization, options)
        compiled.append(triton.compile(ASTSource(kernel, *source), target, vars(options)))

    with mock.patch.object(JITFunction, "run", run):
        yield compiled

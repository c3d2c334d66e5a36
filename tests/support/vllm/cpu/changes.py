"""Runs the launcher on a vLLM that has changed as a later release might.

Each function is a server's `main`. It changes only vLLM, whose engine is then forked.
"""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from prefixgate_worker.vllm_plugin.launcher import main

_CUTS = ("_clip_prefill_chunk_end", "_reserve_prefill_lookahead")
CUTS = [name for name in _CUTS if hasattr(Scheduler, name)]


def renames_the_cut():
    for name in CUTS:
        delattr(Scheduler, name)
    main()


def never_calls_the_cut():
    """A property hides the hook, which is an attribute of the instance."""
    setattr(Scheduler, CUTS[0], property(getattr(Scheduler, CUTS[0]).__get__, lambda *_: None))
    main()


def ignores_the_cut():
    original = getattr(Scheduler, CUTS[0])

    def ignoring(scheduler, hook):
        scheduler.cut = lambda request, start, count: hook(request, start, count) and count

    def current(scheduler):
        return getattr(scheduler, "cut", original.__get__(scheduler))

    setattr(Scheduler, CUTS[0], property(current, ignoring))
    main()


def keeps_the_kv_elsewhere():
    def copy(runner, caches):
        runner.copies = [each.clone() for each in caches]

    StandaloneCPUModelRunner.kv_caches = property(lambda runner: runner.copies, copy)
    main()


def renames_the_kv():
    warm_up = CPUWorker.compile_or_warm_up_model

    def warm_up_and_rename(worker):
        times = warm_up(worker)
        del worker.model_runner.kv_caches
        return times

    CPUWorker.compile_or_warm_up_model = warm_up_and_rename
    main()


def skips_zeroing():
    _change_calls(lambda args: ("confirm",) if args[:1] == ("zero",) else args)
    main()


def fails_in_a_purge():
    _change_calls(lambda args: ("fail",) if args == ("confirm",) else args)
    main()


def _change_calls(change):
    call = UniProcExecutor.collective_rpc

    def collective_rpc(executor, method, timeout=None, args=(), *others, **keywords):
        args = change(args) if callable(method) else args
        return call(executor, method, timeout, args, *others, **keywords)

    UniProcExecutor.collective_rpc = collective_rpc

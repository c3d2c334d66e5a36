"""Selects vLLM's CPU runner that needs no Triton, and schedules as vLLM does on a GPU."""

import importlib
import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from tests.support.vllm.cpu import adjustments


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """On x86 vLLM demands a build of Triton that is not on PyPI."""
        return CpuArchEnum.OTHER

    @classmethod
    def get_attn_backend_cls(cls, *choices, **named_choices):
        return f"{__package__}.backend.Attention"

    @classmethod
    def import_kernels(cls):
        for name in ("attention", "batch", "mamba", "sampling"):
            importlib.import_module(f"{__package__}.kernels.{name}")

    @classmethod
    def update_block_size_for_backend(cls, config):
        """Each rank calls this once, after it has loaded the model and before its first step."""
        adjustments.before_first_step()
        super().update_block_size_for_backend(config)

    @classmethod
    def check_and_update_config(cls, config):
        """Keeps three choices that the CPU platform overrides and a GPU's does not."""
        is_async = config.scheduler_config.async_scheduling
        executor = config.parallel_config.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(config)
        config.scheduler_config.async_scheduling = is_async
        config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

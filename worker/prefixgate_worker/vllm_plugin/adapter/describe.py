"""Reads the sizes and the format of vLLM's cache, and refuses a model that cannot be served."""

from hashlib import blake2b

from vllm.v1.core.sched.scheduler import Scheduler

from prefixgate_worker.vllm_plugin import protocol as p
from prefixgate_worker.vllm_plugin.adapter import releases
from prefixgate_worker.vllm_plugin.adapter.pool import FIRST_ID
from prefixgate_worker.vllm_plugin.adapter.requests import Layout
from prefixgate_worker.vllm_plugin.host import Limits, Ranks, Unsupported
from prefixgate_worker.vllm_plugin.memory import Part

# In one step, a recurrent group can take blocks for a new state, for a copy and for a checkpoint.
_EXTRA_DECODE_BLOCKS = 4
_NOT_IN_THE_KV = ("_name_or_path", "transformers_version")


def check(scheduler: Scheduler) -> None:
    """Raises Unsupported for what only vLLM's final configuration shows."""
    model = scheduler.vllm_config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise Unsupported("it is not a decoder that generates one token after another")
    groups = scheduler.kv_cache_config.kv_cache_groups
    if scheduler.connector or any(group.host_resident for group in groups):
        raise Unsupported("it keeps copies of the KV that a purge could not reach")
    if not scheduler.cache_config.enable_prefix_caching:
        raise Unsupported("vLLM has turned prefix caching off")
    if not scheduler.scheduler_config.enable_chunked_prefill:
        raise Unsupported("vLLM has turned chunked prefill off, which fair steps need")


def limits(layout: Layout) -> Limits:
    scheduler = layout.scheduler
    block_size, speculation = scheduler.block_size, scheduler.vllm_config.speculative_config
    # A long prompt costs a block of each full-attention group. Other groups keep only its end.
    blocks_per_block = sum(block_size // size for size in layout.chained.values())
    drafting = speculation.max_num_new_slots_for_drafting if speculation else 0
    num_ahead = scheduler.num_spec_tokens + scheduler.num_lookahead_tokens
    return Limits(
        num_blocks=layout.pool.num_gpu_blocks - FIRST_ID,
        block_size=block_size,
        tokens_per_block=max(1, block_size // max(1, blocks_per_block)),
        context_tokens=scheduler.max_model_len,
        num_slots=scheduler.max_num_active_reqs,
        step_tokens=scheduler.max_num_scheduled_tokens,
        min_chunk=max(
            block_size if scheduler.need_mamba_block_aligned_split else 1,
            2 * getattr(scheduler, "prefill_chunk_alignment", 0),
            2 * scheduler.num_prefill_lookahead,
        ),
        decode_tokens=1 + scheduler.num_spec_tokens + drafting,
        decode_blocks=len(layout.groups) * (num_ahead + _EXTRA_DECODE_BLOCKS),
        is_dense=layout.is_dense,
    )


def server(layout: Layout, sizes: Limits, ranks: Ranks) -> tuple[p.Description, list[int]]:
    """Returns the description, and each rank's bytes of a block if blocks can be stored."""
    why_unstorable = _why_unstorable(layout)
    parts: list[Part] = ranks.call("describe", not why_unstorable).result()
    description = p.Description(
        version=p.VERSION,
        vllm_version=releases.VERSION,
        block_size=sizes.block_size,
        num_blocks=sizes.num_blocks,
        tokens_per_block=sizes.tokens_per_block,
        context_tokens=sizes.context_tokens,
        num_ranks=len(parts),
        lookahead_tokens=layout.pool.num_hash_lookahead_tokens,
        kv_format=None if why_unstorable else _format(layout.scheduler, parts),
        why_unstorable=why_unstorable,
    )
    return description, [] if why_unstorable else [part.num_bytes for part in parts]


def _why_unstorable(layout: Layout) -> str:
    if not layout.is_dense:
        return "the model has sliding windows, recurrent layers or several kinds of blocks"
    if layout.pool.num_hash_lookahead_tokens:
        return "with this --speculative-config, a block's KV depends on the token after the block"
    return ""


def _format(scheduler: Scheduler, parts: list[Part]) -> p.KVFormat:
    config = scheduler.vllm_config
    model, parallel = config.model_config, config.parallel_config
    settings = {k: v for k, v in model.hf_text_config.to_dict().items() if k not in _NOT_IN_THE_KV}
    # Some kinds of RoPE scaling go by the context's length.
    weights = (sorted(settings.items()), model.dtype, model.quantization, model.max_model_len)
    layout = (
        releases.VERSION,
        config.cache_config.cache_dtype,
        config.device_config.device_type,
        parallel.tensor_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
        [part.layout for part in parts],
    )
    return p.KVFormat(
        block_bytes=sum(part.num_bytes for part in parts),
        fingerprint=_digest(weights, [part.weights for part in parts]),
        layout=f"vllm {_digest(layout)}",
    )


def _digest(*values: object) -> str:
    return blake2b(repr(values).encode(), digest_size=16).hexdigest()

"""A request in the plug-in's words, and its tokens and errors in ours."""

from collections.abc import Iterator

from prefixgate.internal.cache.hashing import TOKEN_BYTES
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_worker import serving
from prefixgate_worker.policy.pins import OverLimit
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Sampled
from prefixgate_worker.vllm import completion
from prefixgate_worker.vllm.session.tenants import Tenants
from prefixgate_worker.vllm_plugin import protocol as p


def submit(
    request: Request, number: int, tenants: Tenants, server: p.Description, *, awaits_kv: bool
) -> p.Submit:
    spec = request.spec
    tag = p.Tag(
        number,
        tenants.alias(request.tenant),
        request.scope_id,
        request.caches,
        request.num_public * request.block_size,
        spec.pin_seconds,
        awaits_kv,
        spec.user_key and tenants.salt(spec.user_key),
        request.num_shared * request.block_size,
        spec.keep_seconds,
        (spec.kept_instructions.num_blocks * request.block_size, spec.kept_instructions.seconds),
    )
    salt = tenants.salt(spec.namespace_key)
    if spec.max_tokens:
        return p.Submit(tag, salt, spec.token_ids, completion.sampling_for(request))
    # vLLM computes a prompt's last token even if it has it, so a warm gets one more. That token
    # must not become part of a block's hash, where no real prompt would match it.
    padding = b"" if server.lookahead_tokens else bytes(TOKEN_BYTES)
    padded = (spec.token_ids + padding)[: (server.context_tokens - 1) * TOKEN_BYTES]
    return p.Submit(tag, salt, padded, p.Sampling())


def tokens_of(output: p.Output, num_top: int) -> Iterator[Sampled]:
    if not output.logprobs:
        yield from (Sampled(token_id, 0.0) for token_id in output.token_ids)
        return
    for token_id, listed in zip(output.token_ids, output.logprobs, strict=True):
        # vLLM lists the chosen token too, wherever it ranks.
        top = sorted(listed.items(), key=lambda each: -each[1])[:num_top]
        yield Sampled(token_id, listed[token_id], tuple(top))


def refusal_for(request: Request, last: p.Output, ended: p.Ended | None) -> Refusal | None:
    """Returns why a request has failed, from its last output and the engine's last report."""
    if ended and (over := ended.pin_refusal):
        limit = OverLimit(over.unit, over.wanted, over.allowed, over.retry_seconds)
        return serving.pin_refusal(limit, lambda count: count * request.block_size)
    if ended and ended.is_too_large:
        return refusals.does_not_fit(len(request.tokens))
    match last.finish:
        case "invalid":
            return completion.invalid(last.problem)
        case "full":
            return completion.queue_is_full()
        case "failed":
            return refusals.model_failed()
        case "aborted":
            return Refusal(Kind.UNAVAILABLE, "vLLM has aborted the request")
    return None

"""A request in the words of vLLM's /v1/completions, and its tokens and errors in ours."""

from collections.abc import Iterator, Sequence

import msgspec

from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Sampled
from prefixgate_worker.vllm.client import Choice, Refused
from prefixgate_worker.vllm_plugin.protocol import MAX_BIASED_TOKENS, MAX_STOP_TOKENS, Sampling

_MAX_CAUSE_CHARS = 300
_MAX_TOP_K = 2**31 - 1  # vLLM keeps it in an int32.
_SPECULATION_ADVICE = (
    ' (tool_choice "none" is sent as a logit_bias); upgrade vLLM, or drop its --speculative-config'
)

Body = dict[str, object]


def check(request: Request, eos_ids: frozenset[int]) -> None:
    """Raises Refusal for what vLLM must not be sent."""
    if request.sampling.grammar and not request.stop_token_ids <= eos_ids:
        problem = ": vLLM would stop at one inside a schema or a call; leave them out"
        raise Refusal(Kind.INVALID, problem, field=("stop_token_ids",))
    for name, count, limit in [
        ("logit_bias", len(request.sampling.logit_bias), MAX_BIASED_TOKENS),
        ("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKENS),
    ]:
        if count > limit:
            problem = f"names {count} tokens, and vLLM takes at most {limit}"
            raise Refusal(Kind.INVALID, problem, field=(name,))


def can_pause(request: Request) -> bool:
    """Whether a second completion could continue the answer. vLLM would take it for a prompt."""
    sampling = request.sampling
    return not (sampling.grammar or sampling.presence_penalty or sampling.frequency_penalty)


def greedy(model: str, prompt: Sequence[int], salt: str, max_tokens: int = 1) -> Body:
    """It states each field that vLLM would otherwise take from generation_config.json."""
    return {
        "model": model,
        "prompt": list(prompt),
        "cache_salt": salt,
        "max_tokens": max_tokens,
        "temperature": 0.0,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,  # The gateway names the tokens that end an answer.
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }


def sampling_for(request: Request, limit: int = 0) -> Sampling:
    """Returns how to choose the rest of an answer, or its next `limit` tokens if that is set."""
    spec, sampling = request.spec, request.sampling
    num_said = len(request.tokens) - request.num_prompt
    num_left = spec.max_tokens - len(request.logprobs)
    num_left = min(num_left, limit or num_left)
    top_p = sampling.top_p if sampling.HasField("top_p") else 1.0
    has_penalty = sampling.HasField("repetition_penalty")
    return Sampling(
        max_tokens=num_left,
        min_tokens=min(max(0, sampling.min_tokens - num_said), num_left),
        temperature=sampling.temperature,
        top_p=top_p or 1.0,  # vLLM refuses 0, which keeps one token.
        top_k=min(sampling.top_k, _MAX_TOP_K) if top_p else 1,
        min_p=sampling.min_p,
        # -1 would mean no seed. A draw depends on the seed and the token's position alone, so an
        # answer is the same in several completions as in one.
        seed=sampling.seed % 2**63,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty if has_penalty else 1.0,
        logit_bias=dict(sampling.logit_bias),
        stop_token_ids=sorted(request.stop_token_ids),
        grammar=sampling.grammar,
        top_logprobs=None if spec.omit_logprobs else sampling.top_logprobs,
    )


def body_for(request: Request, model: str, salt: str, context_tokens: int, limit: int = 0) -> Body:
    """Returns the completion for the rest of an answer, or for its next `limit` tokens if set."""
    if not request.spec.max_tokens:
        # vLLM computes a prompt's last token even if it has it, and generates at least one.
        return greedy(model, [*request.tokens, 0][: context_tokens - 1], salt)
    sampling = msgspec.structs.asdict(sampling_for(request, limit))
    grammar, bias, top = map(sampling.pop, ("grammar", "logit_bias", "top_logprobs"))
    body = greedy(model, request.tokens, salt) | sampling
    if bias:
        body["logit_bias"] = {str(token): value for token, value in bias.items()}
    if grammar:
        body["structured_outputs"] = {"grammar": grammar}
    if top is not None:
        body |= {"logprobs": top, "return_tokens_as_token_ids": True}
    return body


def tokens_of(choice: Choice, num_top: int) -> Iterator[Sampled]:
    for i, token_id in enumerate(choice.token_ids or ()):
        if not choice.logprobs:
            yield Sampled(token_id, 0.0)
            continue
        # vLLM lists the chosen token too, wherever it ranks.
        listed = choice.logprobs.top_logprobs[i].items()
        top = [(int(name.removeprefix("token_id:")), logprob) for name, logprob in listed]
        top.sort(key=lambda each: -each[1])
        yield Sampled(token_id, choice.logprobs.token_logprobs[i], tuple(top[:num_top]))


def refusal_for(error: Refused, salt: str) -> Refusal:
    if error.status in (400, 422):
        return invalid(error.said.replace(salt, "..."))
    if error.status == 429:
        return queue_is_full()
    return Refusal(Kind.UNAVAILABLE, f"vLLM answered with {error}")


def invalid(said: str) -> Refusal:
    cause = said[:_MAX_CAUSE_CHARS]
    advice = _SPECULATION_ADVICE if "speculative" in cause else ""
    return Refusal(Kind.INVALID, f"vLLM refuses the request: {cause}{advice}")


def queue_is_full() -> Refusal:
    return Refusal(Kind.WORKER_FULL, "vLLM's queue is full", retry_seconds=1)

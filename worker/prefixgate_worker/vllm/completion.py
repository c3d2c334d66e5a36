"""A request in the words of vLLM's /v1/completions, and its tokens and errors in ours."""

from collections.abc import Iterator, Sequence

from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Sampled
from prefixgate_worker.vllm.client import Choice, Refused

# Past these, vLLM's GPU sampler raises an error in the engine's loop, which every request shares.
_MAX_BIASED_TOKENS = 1024
_MAX_STOP_TOKENS = 120  # of 128, to which vLLM adds the model's own
_MAX_CAUSE_CHARS = 300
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
        ("logit_bias", len(request.sampling.logit_bias), _MAX_BIASED_TOKENS),
        ("stop_token_ids", len(request.stop_token_ids), _MAX_STOP_TOKENS),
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


def body_for(request: Request, model: str, salt: str, context_tokens: int, limit: int = 0) -> Body:
    """Returns the completion for the rest of an answer, or for its next `limit` tokens if set."""
    spec, sampling = request.spec, request.sampling
    if not spec.max_tokens:
        # vLLM computes a prompt's last token even if it has it, and generates at least one.
        return greedy(model, [*request.tokens, 0][: context_tokens - 1], salt)
    num_said = len(request.tokens) - request.num_prompt
    num_left = spec.max_tokens - len(request.logprobs)
    num_left = min(num_left, limit or num_left)
    body = greedy(model, request.tokens, salt, num_left) | {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        # -1 would mean no seed. A draw depends on the seed and the token's position alone, so an
        # answer is the same in several completions as in one.
        "seed": sampling.seed % 2**63,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "min_tokens": min(max(0, sampling.min_tokens - num_said), num_left),
        "stop_token_ids": sorted(request.stop_token_ids),
    }
    if sampling.HasField("top_p"):
        body |= {"top_p": sampling.top_p} if sampling.top_p else {"top_k": 1}  # vLLM refuses 0.
    if sampling.HasField("repetition_penalty"):
        body["repetition_penalty"] = sampling.repetition_penalty
    if sampling.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    if sampling.grammar:
        body["structured_outputs"] = {"grammar": sampling.grammar}
    if not spec.omit_logprobs:
        body |= {"logprobs": sampling.top_logprobs, "return_tokens_as_token_ids": True}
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
        cause = error.said.replace(salt, "...")[:_MAX_CAUSE_CHARS]
        if "speculative" in cause:
            cause += _SPECULATION_ADVICE
        return Refusal(Kind.INVALID, f"vLLM refuses the request: {cause}")
    if error.status == 429:
        return Refusal(Kind.WORKER_FULL, "vLLM's queue is full", retry_seconds=1)
    return Refusal(Kind.UNAVAILABLE, f"vLLM answered with {error}")

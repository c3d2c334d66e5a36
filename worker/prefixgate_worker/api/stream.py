"""Sends a request's tokens and its usage to the gateway, no faster than the gateway allows."""

from prefixgate.internal.rpc.calls import Context
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.request import Request
from prefixgate_worker.serving import ServingEngine

_PUBLISH_WAIT_SECONDS = 0.25


def apply_update(engine: ServingEngine, request: Request, data: bytes) -> None:
    """Stops the request or allows it more tokens, as the serialised RunUpdate says."""
    update = pb.RunUpdate.FromString(data)
    if update.stop:
        stopped = Refusal(Kind.CANCELLED, "the gateway stopped the request")
        engine.end(request)
        request.refusal = stopped  # Also if it had finished, and its last tokens are unsent.
        request.changed.set()
        return
    if len(request.logprobs) > request.allowed_tokens:
        request.changed.set()
    request.allowed_tokens = update.allowed_tokens
    engine.resume(request)


class ResponseStream:
    def __init__(self, request: Request, outbox: Outbox, context: Context) -> None:
        self._request = request
        self._outbox = outbox
        self._context = context
        self._num_sent = 0

    async def send_all(self) -> None:
        """Sends each token as it comes, until the request ends. Raises the request's Refusal."""
        request, write = self._request, self._context.write
        while True:
            await request.changed.wait()
            request.changed.clear()
            if request.refusal:
                if request.input_tokens:
                    await write(self._next_response())  # The work done so far is billed.
                raise request.refusal
            if request.done and len(request.logprobs) <= request.allowed_tokens:
                break
            if request.logprobs and not self._num_sent and request.has_added_to_cache:
                self._outbox.flush(request.tenant)  # Others can now be routed to the whole prompt.
            await write(self._next_response())
        if request.has_added_to_cache:
            # The end waits for the index, so that a chat's next turn hits. The tokens do not.
            published = self._outbox.flush(request.tenant)
            if not published.is_set():
                await write(self._next_response())
                await wait_for(published, _PUBLISH_WAIT_SECONDS)
        last = self._next_response()
        last.finish_reason = request.finish_reason
        await write(last)

    def _next_response(self) -> pb.RunResponse:
        """Returns the tokens that may be sent now, and the usage so far."""
        request, start = self._request, self._num_sent
        end = self._num_sent = min(len(request.logprobs), request.allowed_tokens)
        response = pb.RunResponse()  # Setting fields is faster than passing them.
        response.token_ids.extend(
            request.tokens[request.num_input + start : request.num_input + end]
        )
        response.input_tokens = request.input_tokens
        response.generated_tokens = len(request.logprobs)
        response.recomputed_tokens = request.recomputed_tokens
        response.cached_tokens = request.cached_tokens or 0
        response.loaded_tokens = request.loaded_tokens
        response.miss_reason = request.reported_miss_reason()
        response.is_estimate = request.is_estimate
        response.logprobs.extend(request.logprobs[start:end])
        for top in request.top_logprobs[start:end]:
            token_ids, logprobs = zip(*top, strict=True)
            response.top_logprobs.add(token_ids=token_ids, logprobs=logprobs)
        return response

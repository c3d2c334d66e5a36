"""A fake OpenAI-compatible engine, which stands behind the peers as a model-free worker does."""

import asyncio
import json
import sys
import time
from typing import Any

import uvloop
from aiohttp import web

_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "free"}
_USAGE = {"prompt_tokens": 200, "completion_tokens": 1, "total_tokens": 201}
_MESSAGE = {"message": {"role": "assistant", "content": " word"}, "finish_reason": "length"}
_WHOLE = _HEAD | {
    "object": "chat.completion",
    "choices": [{"index": 0} | _MESSAGE],
    "usage": _USAGE,
}


def _event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = _HEAD | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


class _Engine:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        if not self._step_seconds:
            return web.json_response(_WHOLE)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        token = _event({"content": " word"})
        try:
            for _ in range(json.loads(body)["max_tokens"]):
                # As in a real engine, all streams get their tokens at the end of one step.
                await asyncio.sleep(
                    self._step_seconds - time.monotonic() % self._step_seconds + 1e-3
                )
                await response.write(token)
            await response.write(_event({}, "length") + b"data: [DONE]\n\n")
        except ConnectionError:  # The round has ended.
            pass
        return response

    async def other(self, request: web.Request) -> web.Response:
        """Answers health checks, and a peer's questions about the model."""
        models: list[dict[str, Any]] = [{"id": "free", "object": "model", "owned_by": "vllm"}]
        return web.json_response({"object": "list", "data": models})


if __name__ == "__main__":
    engine, app = _Engine(float(sys.argv[2])), web.Application(client_max_size=1 << 26)
    app.add_routes(
        [web.post("/v1/chat/completions", engine.chat), web.get("/{_:.*}", engine.other)]
    )
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, backlog=2048, print=None, loop=loop)

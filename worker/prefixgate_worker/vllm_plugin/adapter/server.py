"""Adds the plug-in to vLLM's API server, and submits the worker's requests to the engine."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.logger import init_logger
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from prefixgate_worker.vllm_plugin import protocol as p
from prefixgate_worker.vllm_plugin import session
from prefixgate_worker.vllm_plugin.adapter import releases
from prefixgate_worker.vllm_plugin.adapter.requests import TAG
from prefixgate_worker.vllm_plugin.host import Submission, Unsupported
from prefixgate_worker.vllm_plugin.proof import prove
from prefixgate_worker.vllm_plugin.routes import routes

_FINISHES: dict[str | None, p.Finish] = {None: "", "abort": "aborted", "error": "failed"}
# Any top_p below this keeps only the likeliest token, and a GPU may round a far smaller one to 0.
_MIN_TOP_P = 1e-7

log = init_logger("vllm.prefixgate")  # vLLM configures only the loggers under its own name.


class Plugin:
    """Middleware that passes every request on. It is only a way into the server's start.

    The routes go behind vLLM's own middleware, so --api-key guards them.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return
        server = scope["app"]
        async with contextlib.AsyncExitStack() as stack:
            try:
                engine = server.state.engine_client
                sessions = await stack.enter_async_context(session.connect(_Frontend(engine)))
                await _prove_while_alive(engine, sessions)
            except Exception as error:
                await receive()
                message = f"prefixgate-vllm: {releases.refusal(error)}"
                await send({"type": "lifespan.startup.failed", "message": message})
                return
            server.router.routes[:0] = routes(sessions)
            log.info("The prefixgate plug-in has proved its hooks.")
            if why := sessions.description.why_unstorable:
                log.info("A worker cannot use --kv-store with this server: %s.", why)
            await self._app(scope, receive, send)


async def _prove_while_alive(engine: Any, sessions: session.Sessions) -> None:
    """Raises Unsupported. A dead engine answers no command, so the proof alone would wait."""
    proving = asyncio.create_task(prove(sessions))
    while not (proving.done() or engine.errored):
        await asyncio.wait([proving], timeout=session.TICK_SECONDS)
    if engine.errored:
        proving.cancel()
        await asyncio.gather(proving, return_exceptions=True)
        raise Unsupported("its engine has ended, for the reason logged above")
    proving.result()


class _Frontend:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._calls: set[asyncio.Task[None]] = set()

    async def prepare(
        self, tag: p.Tag, salt: str, token_ids: Sequence[int], sampling: p.Sampling
    ) -> Submission:
        engine, name = self._engine, f"prefixgate-{tag.number}"
        prompt = {"type": "token", "prompt_token_ids": [*token_ids], "cache_salt": salt}
        try:
            parameters = _parameters(sampling, tag, engine.model_config.max_model_len)
            if sampling.grammar:  # `add_request` would check it on the event loop.
                tasks = await engine.get_supported_tasks()
                process = engine.input_processor.process_inputs_async
                prompt = await process(name, prompt, parameters, supported_tasks=tasks)
        except Exception as error:
            return partial(_refuse, _output(tag.number, error))
        return partial(self._submit, tag.number, name, prompt, parameters)

    async def _submit(
        self,
        number: int,
        name: str,
        prompt: object,
        parameters: SamplingParams,
        on_output: Callable[[p.Output], None],
    ) -> str:
        def put(output: Any) -> None:
            on_output(_output(number, output))

        try:
            collector = await self._engine.add_request(name, prompt, parameters)
            # Outputs then reach the session with no task for each request.
            collector.put = put
            if early := collector.get_nowait():
                put(early)
        except Exception as error:
            return await _refuse(_output(number, error), on_output)
        return collector.request_id  # type: ignore[no-any-return]

    async def abort(self, names: list[str]) -> None:
        if names:
            with contextlib.suppress(EngineDeadError):
                await self._engine.abort(names, internal=True)

    async def command(self, command: bytes) -> None:
        self._calls.add(task := asyncio.create_task(self._obey(command)))
        task.add_done_callback(self._calls.discard)
        await asyncio.sleep(0)  # The task sends the command before it first waits.

    async def connect(self, address: str) -> bytes:
        call = self._engine.engine_core.call_utility_async
        return await call("prefixgate_connect", address)  # type: ignore[no-any-return]

    async def _obey(self, command: bytes) -> None:
        with contextlib.suppress(Exception):  # The engine logs its errors, and its death.
            await self._engine.engine_core.call_utility_async("prefixgate_obey", command)


async def _refuse(refusal: p.Output, on_output: Callable[[p.Output], None]) -> str:
    on_output(refusal)
    return ""


def _parameters(sampling: p.Sampling, tag: p.Tag, context_tokens: int) -> SamplingParams:
    grammar = sampling.grammar
    return SamplingParams(
        # vLLM's runner adds each of these to the prompt's length, in an int32.
        max_tokens=min(sampling.max_tokens, context_tokens),
        min_tokens=min(sampling.min_tokens, context_tokens),
        temperature=sampling.temperature,
        top_p=max(sampling.top_p, _MIN_TOP_P),
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        stop_token_ids=sampling.stop_token_ids,
        structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
        logprobs=sampling.top_logprobs,
        ignore_eos=True,  # The gateway names the tokens that end an answer.
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={TAG: p.encode(tag)},
        skip_clone=True,
    )


def _output(number: int, output: Any) -> p.Output:
    if isinstance(output, VLLMClientError | ValueError):
        return p.Output(number, [], finish="invalid", problem=str(output))
    if isinstance(output, GracefulHTTPError):
        return p.Output(number, [], finish="full")
    if isinstance(output, Exception):  # Its message could quote the prompt.
        finish: p.Finish = "aborted" if isinstance(output, EngineDeadError) else "failed"
        return p.Output(number, [], finish=finish, problem=type(output).__name__)
    [choice] = output.outputs
    logprobs = choice.logprobs and [
        {token_id: each.logprob for token_id, each in position.items()}
        for position in choice.logprobs
    ]
    finish = _FINISHES.get(choice.finish_reason, "done")
    return p.Output(number, [*choice.token_ids], logprobs or None, finish)

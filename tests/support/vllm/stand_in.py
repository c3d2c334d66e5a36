"""Plays vLLM from the recording. Only what its cache holds is worked out anew."""

import asyncio
import copy
import itertools
import json
import re
import time

import msgspec
from aiohttp import web
from tokenizers import Tokenizer

from tests.support.checkpoints import REAL_MODEL
from tests.support.vllm import recording
from tests.support.vllm.cache import Cache
from tests.support.vllm.recording import COMPLETIONS, RESET
from tests.support.vllm.server import Server

BLOCK = 32  # as recorded
TOKEN = 100  # all that it says when it improvises


class StandIn(Server):
    """It refuses a request that is not in the recording, unless it `improvises`.

    `cache_info` replaces labels of vLLM's metric of that name. The attributes make it misbehave.
    """

    def __init__(self, *, improvises=True, events=None, **cache_info):
        super().__init__(events)
        self.bodies = []  # of the completions that it was asked for
        self.prefills = asyncio.Event()  # Clear it, and no request gets its first token.
        self.prefills.set()
        self.token_seconds = 0.001
        self.loses_events = False
        self.counts_cached = self.takes_salts = self.takes_grammars = True
        self.api_key = None
        self.stream_error = None  # a status, with which each stream ends at its start
        self.pages = {e["path"]: e["text"] for e in recording.exchanges() if "chunks" not in e}
        for name, value in cache_info.items():
            page = self.pages["/metrics"]
            self.pages["/metrics"] = re.sub(f',{name}="[^"]*"', f',{name}="{value}"', page)
        self._improvises = improvises
        completions = [each for each in recording.exchanges() if each["path"] == COMPLETIONS]
        completions.sort(key=lambda each: len(each.get("chunks", ())))  # The longest is kept.
        self._answers = {recording.question(each["request"]): each for each in completions}
        self._pattern = next(each["chunks"] for each in completions if _is_whole(each))

    def serve(self, folder):
        """Has it name that checkpoint in place of the recorded one, and tokenise as that does."""
        self.pages["/v1/models"] = self.pages["/v1/models"].replace(REAL_MODEL, str(folder))
        [asked] = {e["request"]["prompt"] for e in recording.exchanges() if "tokenize" in e["path"]}
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        ids = tokenizer.encode(asked, add_special_tokens=False).ids
        self.pages["/tokenize"] = json.dumps({"tokens": ids})
        for question, exchange in self._answers.items():
            if "structured_outputs" in question and exchange["request"]["max_tokens"] == 1:
                self._answers[question] = exchange = copy.deepcopy(exchange)  # the worker's trial
                [choice] = exchange["chunks"][0]["choices"]
                choice["token_ids"] = tokenizer.encode(choice["text"], add_special_tokens=False).ids
        return self

    async def start(self):
        """With an empty cache, as after a restart."""
        info = dict(re.findall(r'(\w+)="([^"]*)"', self.pages["/metrics"]))
        self.cache = Cache(int(info["num_gpu_blocks"]) - 1, int(info["block_size"]))
        self.num_running = self.num_generated = 0
        self.published = []
        self._steps = itertools.count()
        await super().start()

    async def handle(self, request):
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.api_key and request.path.startswith("/v1") and key != self.api_key:
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == COMPLETIONS:
            return await self._complete(request, await request.json())
        if request.path == RESET:
            self.cache.clear()
        if request.path not in self.pages:
            return web.Response(status=404)
        text = self.pages[request.path]
        if request.path == "/metrics":
            text += f"\nvllm:num_requests_running {self.num_running}"
            text += f"\nvllm:generation_tokens_total {self.num_generated}\n"
        return web.Response(text=text)

    async def _complete(self, request, body):
        self.bodies.append(body)
        if "structured_outputs" in body and not self.takes_grammars:
            return _error(400, "Failed to convert the grammar")
        if not (known := self._answers.get(recording.question(body))) and not self._improvises:
            return _error(400, "it is not in the recording")
        if known and "chunks" not in known:
            return web.Response(status=known["status"], text=known["text"])
        response = await self.open_stream(request)
        if self.stream_error:
            error = {"message": f"no, {body['cache_salt']}", "code": self.stream_error}
            await response.write(f"data: {json.dumps({'error': error})}\n\n".encode())
            return response
        self.num_running += 1
        try:
            await self.prefills.wait()
            await self._play(response, body, known["chunks"] if known else self._improvise(body))
        finally:
            self.num_running -= 1
        return response

    async def _play(self, response, body, chunks):
        tokens, salt = [*body["prompt"]], body["cache_salt"] if self.takes_salts else ""
        table = self.cache.reuse(tokens, salt, reports="vllm_xargs" in body)
        details = {"cached_tokens": len(table) * self.cache.block_size}
        try:
            for chunk in chunks:
                for token in chunk["choices"][0]["token_ids"] if chunk["choices"] else ():
                    self.cache.compute(table, tokens, salt)
                    self._publish()
                    tokens.append(token)
                    self.num_generated += 1
                    await asyncio.sleep(self.token_seconds)
                if usage := chunk.get("usage"):
                    counts = {"prompt_tokens_details": details if self.counts_cached else None}
                    chunk = chunk | {"usage": usage | counts}
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            if not chunks[-1].get("usage"):  # The recorded request was cancelled here.
                await asyncio.Event().wait()
            await response.write(b"data: [DONE]\n\n")
        finally:
            self.cache.free(table)

    def _improvise(self, body):
        chunks = [copy.deepcopy(self._pattern[-2]) for _ in range(body["max_tokens"])]
        for chunk in chunks:
            reason = "length" if chunk is chunks[-1] else None
            chunk["choices"][0] |= {"token_ids": [TOKEN], "finish_reason": reason}
        return [*chunks, self._pattern[-1]]

    def _publish(self):
        if events := self.cache.events:
            self.cache.events, number = [], next(self._steps)
            self.published += events
            if not self.loses_events:
                payload = msgspec.msgpack.encode([time.time(), events, 0])
                self.publisher.send_multipart([b"", number.to_bytes(8), payload])


def _is_whole(exchange):
    return "logprobs" not in exchange["request"] and exchange.get("chunks", [{}])[-1].get("usage")


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)

"""OpenVINO GenAI's continuous batching behind just enough HTTP to be a peer in compare.py.

Run this file with the Python of an environment that has openvino-genai. It answers a POST of
{"token_ids": [...], "max_tokens": N} with a server-sent event {"token_ids": [...]} for each step.

One thread does everything, so no token waits for another thread to wake or to get the GIL.
"""

import argparse
import http.client
import itertools
import json
import selectors
import socket
from pathlib import Path

import openvino
import openvino_genai as genai

_BLOCK_TOKENS = 32  # OpenVINO fixes this on a CPU.
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def read_request(connection: socket.socket) -> tuple[list[int], int]:
    """Returns the prompt and max_tokens. It blocks, which a caller on this machine makes brief."""
    with connection.makefile("rb") as stream:
        if not stream.readline():
            raise ConnectionError("the caller hung up")
        length = int(http.client.parse_headers(stream)["Content-Length"])
        body = json.loads(stream.read(length))
    return body["token_ids"], body["max_tokens"]


def chunk(data: bytes) -> bytes:
    """An empty one ends the response."""
    return b"%x\r\n%s\r\n" % (len(data), data)


class Server:
    def __init__(self, pipeline: genai.ContinuousBatchingPipeline, port: int) -> None:
        self._pipeline = pipeline
        self._listener = socket.create_server(("127.0.0.1", port))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
        self._running: dict[socket.socket, genai.GenerationHandle] = {}
        self._request_ids = itertools.count()

    def run(self) -> None:
        while True:
            # Every request that has arrived joins the next step. With none running, this sleeps.
            while ready := self._selector.select(0 if self._running else None):
                for key, _ in ready:
                    if key.data is self._listener:
                        self._accept()
                    else:
                        self._admit(key.data)
            self._pipeline.step()
            for connection in list(self._running):
                self._send_tokens(connection)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _admit(self, connection: socket.socket) -> None:
        try:
            token_ids, max_tokens = read_request(connection)
            prompt = openvino.Tensor(openvino.Type.i64, openvino.Shape([1, len(token_ids)]))
            prompt.data[0] = token_ids
            greedy = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
            handle = self._pipeline.add_request(next(self._request_ids), prompt, greedy)
            self._running[connection] = handle
            connection.sendall(_HEAD)
        except (OSError, KeyError, RuntimeError, TypeError, ValueError):  # gone, or a bad request
            self._drop(connection)

    def _send_tokens(self, connection: socket.socket) -> None:
        handle, data = self._running[connection], b""
        while handle.can_read():
            if tokens := [t for output in handle.read().values() for t in output.generated_ids]:
                data += chunk(f"data: {json.dumps({'token_ids': tokens})}\n\n".encode())
        if handle.get_status() != genai.GenerationStatus.RUNNING:
            data += chunk(b"")
            del self._running[connection]
        try:
            if data:
                connection.sendall(data)
        except OSError:
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        if handle := self._running.pop(connection, None):
            handle.cancel()
        self._selector.unregister(connection)
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, default=18083)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kv-tokens", type=int, default=8192, help="the size of its pool")
    parser.add_argument("--step-tokens", type=int, help="the most in one step; by default its own")
    parser.add_argument(
        "--precision",
        choices=["f32", "bf16"],
        default="f32",
        help="of its arithmetic. OpenVINO itself picks bf16 where the processor has it",
    )
    arguments = parser.parse_args()

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.num_kv_blocks = arguments.kv_tokens // _BLOCK_TOKENS
    if arguments.step_tokens:
        scheduler.max_num_batched_tokens = arguments.step_tokens
    properties = {
        "KV_CACHE_PRECISION": "f16",  # Its default has 8 bits.
        "INFERENCE_PRECISION_HINT": arguments.precision,
        "INFERENCE_NUM_THREADS": arguments.threads,
        "ENABLE_HYPER_THREADING": True,  # Otherwise two virtual CPUs of one core get one thread.
    }
    pipeline = genai.ContinuousBatchingPipeline(arguments.model, scheduler, "CPU", properties)
    server = Server(pipeline, arguments.port)
    print(f"OpenVINO GenAI {genai.__version__} at http://127.0.0.1:{arguments.port}", flush=True)
    server.run()


if __name__ == "__main__":
    main()

"""Logging is set up for a whole process, so this file also runs as one."""

import asyncio
import json
import subprocess
import sys

import grpc
import pytest

from prefixgate.internal.runtime.telemetry import configure_logging


async def flood(_, context):
    while True:
        await context.write(bytes(1 << 20))


async def overlap(_, context):
    await context.write(b"")
    await asyncio.gather(flood(_, context), flood(_, context))


async def crash(_, context):
    raise ZeroDivisionError


async def call_each(*handlers):
    ended = asyncio.Queue()

    def method(handler):
        async def serve(request, context):
            try:
                await handler(request, context)
            finally:
                ended.put_nowait(None)

        return grpc.unary_stream_rpc_method_handler(serve)

    methods = {each.__name__: method(each) for each in handlers}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    for each in handlers:
        async with grpc.aio.insecure_channel(address) as channel:
            call = channel.unary_stream(f"/Test/{each.__name__}")(b"")
            if each is flood:
                await call.read()
                await asyncio.sleep(0.05)  # A write is then waiting for its reader.
                call.cancel()
            await ended.get()
    await server.stop(None)


@pytest.mark.slow
def test_a_caller_that_hangs_up_during_a_write_is_no_error_but_a_handlers_fault_is():
    log = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True)
    events = [json.loads(line)["event"] for line in log.stderr.splitlines() if line[:1] == "{"]
    logged = {name for name in ("flood", "overlap", "crash") if name in " ".join(events)}
    assert logged == {"overlap", "crash"}


if __name__ == "__main__":
    configure_logging("test", "info")
    asyncio.run(call_each(*[flood] * 10, overlap, crash))

"""Callers with small buffers, so that a gateway soon notices when they stop reading."""

import asyncio
import socket

from prefixgate.v1.gateway_pb2 import GenerateRequest
from prefixgate.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support.system import auth
from tests.support.wire import Connection, own_channel, post


def grpc_reader(system, tenant="a", gateway=0, **fields):
    """Starts a Generate call. Read it with `read`, or leave it."""
    small = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)
    channel = own_channel(system.gateways[gateway].address, *small)
    system.closing(channel.close)
    return GatewayServiceStub(channel).Generate(GenerateRequest(**fields), metadata=auth(tenant))


async def http_reader(system, tenant="a", gateway=0, **fields):
    """Asks for a streamed completion, and returns the Connection."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", system.gateways[gateway].settings.http_port))
    connection = Connection(*await asyncio.open_connection(sock=client, limit=4096))
    connection.writer.write(post(fields | {"stream": True}, tenant, connection="close"))

    async def close():
        connection.close()

    system.closing(close)
    return connection

"""Hides the differences between standalone Redis, Sentinel and Cluster. Valkey is the same."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from redis.asyncio import Connection, Redis, RedisCluster, Sentinel, SentinelConnectionPool
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ReadOnlyError, ResponseError, SlotNotCoveredError
from redis.exceptions import TimeoutError as RedisTimeoutError

from prefixgate.internal.config.addresses import split_address
from prefixgate.internal.config.errors import ConfigError

_SOCKET_TIMEOUT_SECONDS = 0.75
_USES_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
_TLS_PARAMETERS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_PARAMETERS = ("sentinel_username", "sentinel_password")


def connect(url: str, max_connections: int) -> "Redis | RedisCluster":
    """Returns a client that connects on first use. Errors never quote the URL's password."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise _bad_url("it is not a URL") from None
    scheme, _, topology = parts.scheme.partition("+")
    over_tcp = scheme in _USES_TLS and topology in ("", "sentinel", "cluster")
    if not over_tcp and parts.scheme != "unix":
        raise _bad_url("it must start with redis[s][+sentinel|+cluster]:// or unix://")
    if "@" in parts.path + parts.query or "#" in url:
        # Part of the password would be taken for a host or a parameter, and end up in a log.
        raise _bad_url("percent-encode each @, /, ? and # in a password")
    query = dict(parse_qsl(parts.query.replace("+", "%2B")))  # In a password, + is no space.
    transport = _transport(_USES_TLS.get(scheme, False), query)
    sentinel_login = {
        name.removeprefix("sentinel_"): query.pop(name)
        for name in _SENTINEL_PARAMETERS
        if topology == "sentinel" and name in query
    }
    if query:
        raise _bad_url(f"the parameter {min(query)} does not apply to {parts.scheme}://")

    options: dict[str, Any] = {
        **transport,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "max_connections": max_connections,
        # Once, on a new connection: this one died while idle, or its server was demoted and the
        # name now leads to another. A script that runs twice does no harm to the index. At worst it
        # counts a request's use of its rates twice, for a minute.
        "retry": Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError, ReadOnlyError)),
    }
    path = [unquote(part) for part in parts.path.split("/") if part]
    if scheme == "unix":
        return Redis(unix_socket_path=unquote(parts.path), **options)
    if topology == "sentinel":
        if not path:
            raise _bad_url("it must name the master, as in redis+sentinel://HOST:PORT/MASTER")
        asking = options | {"username": None, "password": None} | sentinel_login
        sentinel = Sentinel(_nodes(parts, 26379), sentinel_kwargs=asking)
        master: Redis = sentinel.master_for(path[0], db=_database(path[1:]), **options)
        return master
    nodes = _nodes(parts, 6379)
    if topology == "cluster":
        if _database(path):
            raise _bad_url("a cluster has only database 0")
        return RedisCluster(
            startup_nodes=[ClusterNode(host, port) for host, port in nodes],
            require_full_coverage=False,  # A lost shard costs its own tenants' hits only.
            dynamic_startup_nodes=False,  # The names given outlive the nodes' addresses.
            **options,
        )
    if len(nodes) > 1:
        raise _bad_url("several hosts need redis+sentinel:// or redis+cluster://")
    return Redis(host=nodes[0][0], port=nodes[0][1], db=_database(path), **options)


def shard_of(client: "Redis | RedisCluster", key: str) -> str:
    """Names the Cluster node that has a key. Without one, returns ""."""
    if type(client) is RedisCluster:  # On these classes, a failing isinstance takes microseconds.
        with contextlib.suppress(SlotNotCoveredError):
            return node.name if (node := client.get_node_from_key(key)) else ""
    return ""


async def run_pipeline(
    client: "Redis | RedisCluster", key: str, commands: Sequence[bytes], replies: list[Any]
) -> None:
    """Sends packed commands to the server that has `key`, and adds each reply to `replies`.

    An error that the server gives is added as a reply. Nothing is retried or redirected. Unlike
    redis-py's pipelines, it sets one timer in all, and starts no task.
    """
    if type(client) is RedisCluster:
        if not (node := client.get_node_from_key(key)):
            raise SlotNotCoveredError(key)
        connection = node.acquire_connection()
        try:
            await node.disconnect_if_needed(connection)
            await connection.connect()
            await _exchange(connection, commands, replies)
        finally:
            node.release(connection)
    else:
        pool = cast(Redis, client).connection_pool
        connection = await pool.get_connection()
        try:
            await _exchange(connection, commands, replies)
        finally:
            await pool.release(connection)


async def _exchange(connection: Connection, commands: Sequence[bytes], replies: list[Any]) -> None:
    connection.socket_timeout = None
    try:
        async with asyncio.timeout(_SOCKET_TIMEOUT_SECONDS):
            await connection.send_packed_command(b"".join(commands))
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as error:
                    replies.append(error)
    except TimeoutError:
        raise RedisTimeoutError("no reply in time") from None
    finally:
        connection.socket_timeout = _SOCKET_TIMEOUT_SECONDS
        if len(replies) < len(commands):  # Its next user must not get these replies.
            await connection.disconnect(nowait=True)


async def disconnect(client: "Redis | RedisCluster") -> None:
    await client.aclose()
    if isinstance(client, Redis) and isinstance(client.connection_pool, SentinelConnectionPool):
        for sentinel in client.connection_pool.sentinel_manager.sentinels:
            await sentinel.aclose()


def _transport(tls: bool, query: dict[str, str]) -> dict[str, Any]:
    """Takes the parameters that it uses out of `query`."""
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
        "socket_connect_timeout": _SOCKET_TIMEOUT_SECONDS,
    }
    if tls:
        options |= {name: query.pop(name) for name in _TLS_PARAMETERS if name in query}
        for name in _TLS_PARAMETERS:
            if name in options and not Path(options[name]).is_file():
                raise _bad_url(f"{name} names no file: {options[name]}")
        options["ssl_check_hostname"] = query.pop("ssl_check_hostname", "").lower() != "false"
        options["ssl"] = True
    return options


def _nodes(parts: SplitResult, default_port: int) -> list[tuple[str, int]]:
    nodes = parts.netloc.rpartition("@")[2].split(",")
    try:
        return [
            split_address(node if ":" in node.rpartition("]")[2] else f"{node}:{default_port}")
            for node in nodes
        ]
    except ValueError:
        raise _bad_url("each host must be HOST[:PORT]; percent-encode the password") from None


def _database(path: list[str]) -> int:
    if len(path) > 1 or not all(part.isdecimal() for part in path):
        raise _bad_url("the database must be a number")
    return int(path[0]) if path else 0


def _bad_url(reason: str) -> ConfigError:
    return ConfigError(f"--redis-url cannot be used: {reason}")

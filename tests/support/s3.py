"""A real MinIO on loopback, with ways to break it."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import time
from typing import NamedTuple

import httpx
from obstore.store import S3Store

from tests.support import needs
from tests.support.ports import free_port

_USER, _PASSWORD = "tests", "a-password-for-tests"
_START_SECONDS = 60
_VERSIONING = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"


def aws_variables(port):
    """With any of the first three missing, a client would turn to AWS or to a metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_REGION": "us-east-1",
    }


@contextlib.contextmanager
def reaching(port):
    """Stores that are opened in the block, here or in a new process, are those behind the port."""
    others = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("AWS_")}
    os.environ.update(aws_variables(port))
    try:
        yield
    finally:
        for name in aws_variables(port):
            del os.environ[name]
        os.environ.update(others)


class Bucket(NamedTuple):
    url: str  # for --kv-store
    direct: S3Store  # the same place, past any proxy


class Minio:
    def __init__(self, group, host="127.0.0.1"):
        self.port = free_port()
        self._drive = group.folder / f"minio-{self.port}"
        self._drive.mkdir()
        argv = [needs.program("minio"), "server", "--quiet", str(self._drive)]
        argv += ["--address", f"{host}:{self.port}"]
        env = {
            "HOME": str(group.folder),
            "MINIO_ROOT_USER": _USER,
            "MINIO_ROOT_PASSWORD": _PASSWORD,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        self.child = group.spawn(f"minio-{self.port}", argv, env)
        self._wait()

    def bucket(self):
        """A new, empty one. To a MinIO with one drive, each of the drive's folders is a bucket."""
        name = f"test-{secrets.token_hex(6)}"
        (self._drive / name).mkdir()
        url = f"s3://{name}/kv"
        with reaching(self.port):
            return Bucket(url, S3Store.from_url(url, client_options={"allow_http": True}))

    def enable_versioning(self, bucket):
        """obstore has no call for it, and curl can sign one."""
        name = bucket.url.split("/")[2]
        argv = [needs.program("curl"), "--silent", "--fail-with-body", "--noproxy", "*"]
        argv += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{_USER}:{_PASSWORD}"]
        argv += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--request", "PUT"]
        argv += ["--data", _VERSIONING, f"http://127.0.0.1:{self.port}/{name}?versioning="]
        subprocess.run(argv, check=True)

    def kill(self):
        self.child.process.kill()
        self.child.process.wait()

    def start(self):
        self.child.start()
        self._wait()

    def freeze(self):
        self.child.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.child.process.send_signal(signal.SIGCONT)

    def mend(self):
        (self.thaw if self.child.is_alive else self.start)()

    def _wait(self):
        url = f"http://127.0.0.1:{self.port}/minio/health/cluster"
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False, verify=False) as http:
            while True:
                with contextlib.suppress(httpx.TransportError):
                    if http.get(url).is_success:
                        return
                assert self.child.is_alive, self.child.exit_reason()
                assert time.monotonic() < deadline, "MinIO did not start"
                time.sleep(0.05)


class Hold:
    """Keeps back calls: a PUT before the server has it, and any other once it has answered."""

    def __init__(self, method, folder):
        self.method, self.folder = method, folder
        self.caught, self.released = asyncio.Event(), asyncio.Event()
        self.calls = []  # tasks, each done once the server has answered it

    async def release(self):
        """A call goes through even if its caller has left, as one in a network's buffers would."""
        self.released.set()
        await asyncio.gather(*self.calls)


class S3Proxy:
    """Stands before a MinIO, to make it slow or full, and to hold or count calls."""

    def __init__(self, target_port):
        self.port = free_port()
        self.delay_seconds = 0
        self.is_full = False
        self.calls = []  # the method and the target of each
        self._target_port = target_port
        self._holds = []
        self._links = set()

    def hold(self, method, folder):
        """Holds such calls for what lies under a folder of the store, such as `objects/a`."""
        self._holds.append(Hold(method, f"/{folder}/"))
        return self._holds[-1]

    def mend(self):
        self.delay_seconds, self.is_full = 0, False
        for hold in self._holds:
            hold.released.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._link, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    async def _link(self, from_client, to_client):
        """Carries one call."""
        self._links.add(link := asyncio.current_task())
        link.add_done_callback(self._links.discard)
        ends = (OSError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(to_client), contextlib.suppress(*ends):
            head = await from_client.readuntil(b"\r\n\r\n")
            length = head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
            body = await from_client.readexactly(int(length or 0))
            to_client.write(await self._answer(head, body))

    async def _answer(self, head, body):
        method, target = head.decode().split()[:2]
        self.calls.append((method, target))
        await asyncio.sleep(self.delay_seconds)
        if method != "PUT":
            reply = await self._forward(head, body)
            await self._pass_holds(method, target)
            return reply
        await self._pass_holds(method, target)
        if self.is_full:
            return b"HTTP/1.1 507 Full\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        return await self._forward(head, body)

    async def _pass_holds(self, method, target):
        for hold in self._holds:
            if hold.method == method and hold.folder in target and not hold.released.is_set():
                hold.calls.append(asyncio.current_task())
                hold.caught.set()
                await hold.released.wait()

    async def _forward(self, head, body):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target_port)
        with contextlib.closing(to_server):
            to_server.write(head[:-2] + b"Connection: close\r\n\r\n" + body)
            return await from_server.read()

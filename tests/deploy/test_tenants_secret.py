"""`--tenants-secret`, against a real API server. Each test plays the kubelet, by writing files."""

import asyncio
import base64
import shutil
import sys

import pytest
from structlog.testing import capture_logs

from prefixgate import AsyncClient, Error
from prefixgate.internal.config import tenants
from prefixgate.internal.runtime import kubernetes, tenants_secret
from prefixgate.internal.runtime.serving import background
from tests.support.certificates import make_certificates
from tests.support.process_system import ProcessSystem
from tests.support.stores import store_prompt
from tests.support.system import eventually, key_of, write_tenants

pytestmark = pytest.mark.slow

REFUSED = "cannot watch the tenants Secret"
FOLLOWING = "following the tenants Secret"


class Pod:
    """A Secret, its mounted copy, and a service account that may read that Secret alone."""

    def __init__(self, namespace, folder):
        self.namespace = namespace
        self.secret = f"{namespace.name}/tenants"
        self.file = folder / "mounted.yaml"
        self.account = folder / "account"
        self._draft = folder / "draft.yaml"
        self.account.mkdir()
        shutil.copy(namespace.cluster.ca_file, self.account / "ca.crt")
        self.mount("ab")
        self.create_secret("ab")
        self._grant("reader")
        self.use_account("reader")

    def content(self, names):
        """A tenants file with one tenant for each letter."""
        write_tenants(self._draft, {name: {} for name in names})
        return self._draft.read_bytes()

    def mount(self, names):
        self.content(names)
        self._draft.replace(self.file)

    def create_secret(self, names):
        self.namespace.create("secrets", "tenants", data=_data(self.content(names)))

    def edit(self, names=None, content=None):
        data = _data(content or self.content(names))
        self.namespace.call("PATCH", "secrets/tenants", {"data": data})

    def use_account(self, name):
        """Replaces the token, as the kubelet does. The account `default` may read nothing."""
        reply = self.namespace.call("POST", f"serviceaccounts/{name}/token", {"spec": {}})
        (self.account / "token").write_text(reply["status"]["token"])

    def _grant(self, name):
        self.namespace.create("serviceaccounts", name)
        rule = {
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": ["tenants"],
            "verbs": ["get", "list", "watch"],
        }
        binding = {
            "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.namespace.name}"
        for kind, fields in {"roles": {"rules": [rule]}, "rolebindings": binding}.items():
            body = {"metadata": {"name": name}, **fields}
            self.namespace.cluster.call("POST", f"{path}/{kind}", body)


def _data(content):
    return {"tenants.yaml": base64.b64encode(content).decode()}


@pytest.fixture
async def pod(namespace, tmp_path, monkeypatch):
    pod = Pod(namespace, tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.cluster.port))
    monkeypatch.setattr(kubernetes, "ACCOUNT_FOLDER", pod.account)
    monkeypatch.setattr(kubernetes, "ANSWER_SECONDS", 60)
    monkeypatch.setattr(tenants, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(tenants_secret, "RETRY_SECONDS", 0.05)

    async def is_granted():
        try:
            return await kubernetes.SecretKey(pod.secret, "tenants.yaml").read()
        except kubernetes.ApiError:
            return False

    await eventually(is_granted)
    return pod


class Follower:
    """Records each version that a service would apply: its tenants' names, or its error."""

    def __init__(self, pod, logs):
        self._pod = pod
        self._tenants = tenants_secret.open_tenants(pod.file, pod.secret)
        self.logs = logs
        self.versions = []

    async def run(self):
        async for edit in self._tenants.edits():
            is_error = isinstance(edit, Exception)
            self.versions.append(str(edit) if is_error else "".join(edit.tenants))

    async def has(self, *versions):
        await eventually(lambda: len(self.versions) >= len(versions))
        assert self.versions == [*versions]

    def count(self, event):
        return sum(line["event"] == event for line in self.logs)

    async def logged(self, event):
        await eventually(lambda: self.count(event))

    async def mount(self, names):
        """Returns once the service has read the new file."""
        self._pod.mount(names)
        await eventually(lambda: self._tenants._mounted == self._pod.file.read_bytes())

    async def lose_access(self):
        self._pod.use_account("default")
        await self.logged(REFUSED)


@pytest.fixture
def follower(pod, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", 1)  # A token is checked as a watch starts.
    with capture_logs() as logs:
        yield Follower(pod, logs)


async def is_accepted(system, tenant):
    async with AsyncClient(system.gateway.address, key_of(tenant)) as client:
        try:
            return bool(await client.cache_status())
        except Error as error:
            assert error.code.name == "UNAUTHENTICATED"
            return False


@pytest.mark.long
async def test_an_edit_reaches_each_service_while_the_file_stays_as_it_was(
    pod, group, redis_url, tiny_model, folder_store, monkeypatch
):
    """The first gateway follows the file, so the other services must erase by themselves."""
    script = (
        "import pathlib, prefixgate.internal.runtime.kubernetes as k, runpy;"
        f"k.ACCOUNT_FOLDER = pathlib.Path({str(pod.account)!r});"
        "runpy.run_module('prefixgate_cli', run_name='__main__')"
    )
    spawn = group.spawn

    def spawn_in_pod(name, argv, *rest):
        return spawn(name, [sys.executable, "-c", script, *argv[4:]], *rest)

    monkeypatch.setattr(group, "spawn", spawn_in_pod)
    settings = folder_store.settings(model=tiny_model, redis_url=redis_url)
    system = ProcessSystem(group, tenants_secret=pod.secret, **settings)
    await system.start(workers=1, gateways=0, cache_services=1)
    try:
        await system.add("gateways", tenants_secret=None)
        await system.serving(1)
        await store_prompt(system, "a")
        await system.client("a").warm(token_ids=[*range(3, 100)])
        [worker] = system.workers
        assert await worker.metric("prefixgate_worker_blocks", state="cached")
        assert folder_store.objects("a")

        pod.edit("bc")

        async def is_erased():
            in_pool = await worker.metric("prefixgate_worker_blocks", state="cached")
            return not in_pool and not folder_store.objects("a")

        await eventually(is_erased)
        assert await is_accepted(system, "a")

        await system.gateways.pop().stop()
        await (await system.add("gateways")).ready()
        assert [await is_accepted(system, name) for name in "abc"] == [False, True, True]
        pod.edit("cd")
        await eventually(lambda: is_accepted(system, "d"))
        assert not await is_accepted(system, "b")
    finally:
        await system.stop()


async def test_a_gateway_never_starts_with_a_key_that_the_secret_has_lost(pod, start, monkeypatch):
    async def never(_):
        pass

    monkeypatch.setattr(tenants_secret.TenantsSecret, "_follow_api", never)
    pod.edit("bc")
    system = await start(tenants_secret=pod.secret)
    assert [await is_accepted(system, name) for name in "abc"] == [False, True, True]


async def test_a_bad_edit_or_a_deleted_secret_is_rejected_and_never_quoted(pod, follower):
    broken = f"the Secret {pod.secret}: line 1: tenants: must be a mapping"
    gone = f"the Secret {pod.secret} does not exist, or has no key tenants.yaml"
    async with background(follower.run()):
        await follower.logged(FOLLOWING)
        pod.edit(content=b"tenants: confidential")
        await follower.has(broken)
        pod.namespace.call("DELETE", "secrets/tenants")
        await follower.has(broken, gone)
        pod.create_secret("b")
        await follower.has(broken, gone, "b")
    assert "confidential" not in str(follower.logs)


async def test_a_secret_of_the_largest_size_arrives_whole(pod, follower):
    async with background(follower.run()):
        await follower.logged(FOLLOWING)
        pod.edit(content=b"#" * 1_000_000 + b"\n" + pod.content("c"))
        await follower.has("c")


async def test_a_lagging_file_never_undoes_an_edit(pod, follower):
    async with background(follower.run()):
        await follower.logged(FOLLOWING)
        edits = ["abc", "ac", "c"]
        for count, names in enumerate(edits, 1):
            pod.edit(names)
            await follower.has(*edits[:count])
        await follower.mount("abc")
        await follower.lose_access()
        await follower.mount("ac")
        await follower.mount("c")
        await follower.mount("ac")  # The file has caught up, so this is a new edit.
        await follower.has(*edits, "ac")


async def test_a_lagging_file_never_brings_a_version_that_the_watch_missed(pod, follower):
    pod.edit("abc")
    pod.edit("c")
    async with background(follower.run()):
        await follower.has("c")
        await follower.lose_access()
        await follower.mount("abc")
        await follower.mount("c")
        await follower.mount("d")
        await follower.has("c", "d")


async def test_an_edit_that_only_the_file_brought_applies_once_the_watch_fails(
    pod, follower, monkeypatch
):
    """The watch is silent here, as it is when its connection has died unnoticed."""
    has_failed = asyncio.Event()

    async def watch(*_):
        await has_failed.wait()
        raise kubernetes.ApiError("no answer in time")

    monkeypatch.setattr(kubernetes.SecretKey, "watch", watch)
    async with background(follower.run()):
        await follower.logged(FOLLOWING)
        await follower.mount("b")
        assert follower.versions == []
        pod.use_account("default")
        has_failed.set()
        await follower.has("b")


@pytest.mark.parametrize(
    "cause", ["status 403", "status 401", "No such file", "are not set", "CERTIFICATE_VERIFY"]
)
async def test_without_the_api_server_the_file_is_followed_and_that_is_logged_once(
    pod, follower, cause, monkeypatch, tmp_path
):
    ca_file, token = pod.account / "ca.crt", pod.account / "token"
    with monkeypatch.context() as patch:
        {
            "status 403": lambda: pod.use_account("default"),
            "status 401": lambda: token.write_text("expired"),
            "No such file": token.unlink,
            "are not set": lambda: patch.delenv("KUBERNETES_SERVICE_HOST"),
            "CERTIFICATE_VERIFY": lambda: shutil.copy(make_certificates(tmp_path).ca, ca_file),
        }[cause]()
        async with background(follower.run()):
            await follower.logged(REFUSED)
            for names in ("abc", "ac"):
                pod.edit(names)
                await follower.mount(names)
            await follower.has("abc", "ac")
            [line] = follower.logs
            assert cause in line["error"]

            pod.edit("c")
            patch.undo()
            shutil.copy(pod.namespace.cluster.ca_file, ca_file)
            pod.use_account("reader")
            await follower.has("abc", "ac", "c")
            assert follower.count(FOLLOWING) == 1

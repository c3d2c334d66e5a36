"""A database and a bucket for a release. Each function returns the chart's values for its own."""

from tests.cluster.node import ADDRESS
from tests.support.s3 import Minio, aws_variables


def database(release):
    """Runs PostgreSQL in a pod of the default namespace, and makes volumes for the journals."""
    release.node.add_image("postgres", "localhost/postgres:1")
    name, default = release.namespace.name, ("--namespace=default",)
    variables = [f"--env=POSTGRES_{each}=prefixgate" for each in ("USER", "PASSWORD", "DB")]
    as_postgres = '--overrides={"spec": {"securityContext": {"runAsUser": 999}}}'
    options = ["--image=localhost/postgres:1", "--port=5432", "--expose", as_postgres]
    release.kubectl("run", name, *default, *options, *variables)
    release.kubectl("wait", *default, "--for=condition=Ready", f"pod/{name}", "--timeout=2m")
    for _ in range(2):
        release.node.add_volume()
    return {"database": {"url": f"postgresql://prefixgate:prefixgate@{name}.default/prefixgate"}}


def bucket(release, group):
    """Runs MinIO on the node."""
    minio = Minio(group, host="0.0.0.0")
    keys = {name: value for name, value in aws_variables(minio.port).items() if "KEY" in name}
    release.namespace.create("secrets", "bucket", stringData=keys)
    s3 = {"url": minio.bucket().url, "endpoint": f"http://{ADDRESS}:{minio.port}"}
    # A tiny model computes faster than any store can be read.
    worker = {"options": {"kv-store-wait-seconds": 5, "kv-store-buffer-bytes": "64MiB"}}
    return {"store": {"s3": s3 | {"existingSecret": "bucket"}}, "worker": worker}

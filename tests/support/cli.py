"""Runs the `prefixgate` command."""

import asyncio
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "prefixgate_cli"]


def run(*arguments, stdin=None, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("PREFIXGATE_")} | variables
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, check=False
    )


async def run_against(system, key, *arguments, **options):
    """On a thread, since the system runs on this event loop."""
    where = {"PREFIXGATE_ADDRESS": system.gateway.address, "PREFIXGATE_API_KEY": key}
    return await asyncio.to_thread(run, *arguments, **where, **options)

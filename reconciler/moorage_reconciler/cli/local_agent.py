"""Running an agent beside a reconciler. It is a process of its own, as on any hypervisor."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from moorage_common.errors import MoorageError

_STOP_SECONDS = 10.0


async def run_agent(url: str, token: str, state_dir: Path, options: Sequence[str]) -> None:
    """Until it exits. Cancelling stops it."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "moorage_agent", "run", *options),
        *("--url", url, "--state-dir", str(state_dir)),
        env=os.environ | {"MOORAGE_TOKEN": token},
        stdin=asyncio.subprocess.DEVNULL,
    )
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            except TimeoutError:
                process.kill()
        raise
    if status:
        raise MoorageError(f"the agent stopped with status {status}")

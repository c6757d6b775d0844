"""Uses a terminal, ends the session in the way that OPTIONS asks for, and resumes it. Prints what it saw as JSON.

usage: drive_openai_agents.py OPTIONS
"""

import asyncio
import json
import sys
from pathlib import Path

from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec


async def main() -> None:
    client = E2BSandboxClient()
    options = E2BSandboxClientOptions(**json.loads(sys.argv[1]))
    async with await client.create(options=options, snapshot=LocalSnapshotSpec(base_path=Path.cwd())) as first:
        # The framework types the command into a shell, which would outlive it without the exec.
        command = ["exec", "sh", "-c", "read word; echo $word $(tty) >typed"]
        update = await first.pty_exec_start(*command, shell=False, tty=True, yield_time_s=1)
        typed = "hello\n"
        while update.process_id is not None:
            update = await first.pty_write_stdin(session_id=update.process_id, chars=typed, yield_time_s=1)
            typed = ""
        await first.exec("touch /tmp/outside; setsid sleep 86400 >/dev/null 2>&1 &")
    async with await client.resume(first.state) as second:
        seen = {
            "typed": (await second.read(Path("typed"))).read().decode(),
            "outside": (await second.exec("test -e /tmp/outside")).ok(),
            "process": (await second.exec("pgrep -x sleep")).ok(),
        }
    print(json.dumps(seen))


asyncio.run(main())

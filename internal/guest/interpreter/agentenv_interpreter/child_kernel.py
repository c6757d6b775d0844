"""A Jupyter kernel that has a child process run its cells, for Bash or JavaScript.

The child reads a file's name from descriptor 3, runs the file, and writes a line of JSON to descriptor 4.
It starts at the first cell, so that no two sandboxes of a template share its secrets.
"""

import codecs
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

HERE = Path(__file__).parent
LANGUAGE = sys.argv.pop(1)
ARGV = {"bash": ["bash", str(HERE / "cells.sh")], "javascript": ["node", str(HERE / "cells.cjs")]}[LANGUAGE]
CHUNK = 1 << 16


class Child:
    def __init__(self) -> None:
        (orders, self.orders), (self.answers, answers) = os.pipe(), os.pipe()
        renumber = f'exec "$@" 3<&{orders} 4>&{answers} {orders}<&- {answers}>&-'
        self.process = subprocess.Popen(
            ["bash", "-c", renumber, "bash", *ARGV],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=(orders, answers),
            process_group=0,
        )
        os.close(orders)
        os.close(answers)
        assert self.process.stdout
        assert self.process.stderr
        self.streams = {self.process.stdout.fileno(): "stdout", self.process.stderr.fileno(): "stderr"}
        self.decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in self.streams}

    def interrupt(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGINT)


class ChildKernel(Kernel):
    implementation, implementation_version, banner = "agentenv", "1", ""
    language_info = {"name": LANGUAGE}  # noqa: RUF012
    child: Child | None = None

    def tell(self, kind: str, **content: object) -> None:
        self.send_response(self.iopub_socket, kind, content)

    def relay(self, child: Child, ready: list[int]) -> None:
        for fd in child.streams.keys() & ready:
            if data := os.read(fd, CHUNK):
                self.tell("stream", name=child.streams[fd], text=child.decoders[fd].decode(data))
            else:
                del child.streams[fd]

    def await_answer(self, child: Child) -> Any:
        answer = b""
        while not answer.endswith(b"\n") and child.process.poll() is None:
            ready, _, _ = select.select([*child.streams, child.answers], [], [], 0.2)
            self.relay(child, ready)
            if child.answers in ready:
                answer += os.read(child.answers, CHUNK)
        # One read takes all that a pipe holds. More would be from a job in the background.
        self.relay(child, select.select(list(child.streams), [], [], 0)[0])
        if answer.endswith(b"\n"):
            return json.loads(answer)
        os.close(child.orders)
        os.close(child.answers)
        self.child = None
        return {"error": ["KernelDied", f"{ARGV[0]} has exited with status {child.process.returncode}", ""]}

    def do_execute(self, code: str, silent: bool, *_: object, **__: object) -> dict[str, Any]:
        child = self.child = self.child or Child()
        signal.signal(signal.SIGINT, child.interrupt)
        with tempfile.NamedTemporaryFile("w", prefix="cell-", dir="/dev/shm", errors="replace") as cell:
            print(code, file=cell, flush=True)
            with contextlib.suppress(BrokenPipeError):
                os.write(child.orders, f"{cell.name}\n".encode())
            answer = self.await_answer(child)
        reply: dict[str, Any] = {"status": "ok", "execution_count": self.execution_count}
        if "error" in answer:
            name, value, trace = answer["error"]
            reply |= {"status": "error", "ename": name, "evalue": value, "traceback": [trace]}
            self.tell("error", ename=name, evalue=value, traceback=[trace])
        elif "data" in answer and not silent:
            self.tell("execute_result", execution_count=self.execution_count, data=answer["data"], metadata={})
        return reply


IPKernelApp.launch_instance(kernel_class=ChildKernel)

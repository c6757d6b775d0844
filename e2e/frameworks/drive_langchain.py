"""Uses what the tools of a deep agent use, and prints the results as JSON."""

import json

from e2b import Sandbox
from langchain_e2b import E2BSandbox

with Sandbox.create("base") as sandbox:
    backend = E2BSandbox(sandbox=sandbox)
    folder = "/home/user/my notes"
    note = f"{folder}/ünï.txt"
    backend.write(note, "one\ntwo\n")
    backend.edit(note, "two", "three")
    failed = backend.execute("echo out; echo err >&2; exit 3")
    seen = {
        "content": sandbox.files.read(note),
        "ls": [entry["path"] for entry in backend.ls(folder).entries or []],
        "glob": [entry["path"] for entry in backend.glob("*.txt", folder).matches or []],
        "grep": [match["line"] for match in backend.grep("three", folder).matches or []],
        "downloads": [file.error for file in backend.download_files([note, folder, "/missing"])],
        "failed": [failed.exit_code, failed.output.split()],
        "late": backend.execute("sleep 600", timeout=2).exit_code,
    }
print(json.dumps(seen))

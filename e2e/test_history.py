"""What a sandbox has run and changed: history, diff, labels, and the commands that read a paused sandbox."""

import json

import pytest
from e2b import Sandbox
from harness import MIB, PATIENCE, eventually, fork, sh, spawn

PROJECT = "mkdir -p p/docs/old; cd p; seq 20 >main; echo notes >docs/old/notes; echo moved >before; echo true >run"
PATCH_A = r"cd p; sed -i s/^7/seven/ main; rm -r docs; mv before after; chmod +x run; echo x >$'new\nline\e[2J'"
PATCH_B = r"cd p; echo 21 >>main; printf 'red \e]0;title\a \xc2\x9b\n' | tee colour; exit 3"
CHANGES_A = [
    "R /home/user/p/before -> /home/user/p/after",
    "D /home/user/p/docs/",
    "D /home/user/p/docs/old/",
    "D /home/user/p/docs/old/notes",
    "C /home/user/p/main",
    r'A "/home/user/p/new\nline\x1b[2J"',
    "C /home/user/p/run (mode 0644 -> 0755)",
]


def history(server, sandbox, *flags):
    return [json.loads(line) for line in server.cli("history", "--json", *flags, sandbox.sandbox_id).splitlines()]


def output_of(entry):
    return "".join(part.get("text", "") for part in entry.get("output", []))


def state_of(server, sandbox):
    return server.cli("inspect", "--format", "{{.state}}", sandbox.sandbox_id)


@pytest.mark.firecracker
def test_two_forks_show_exactly_their_differences_while_running_and_paused(server, sandbox, tmp_path):
    sh(sandbox, PROJECT)
    a, b = fork(sandbox, 2)
    sh(sandbox, "touch later")
    sh(a, PATCH_A)
    assert server.run("exec", "-n", b.sandbox_id[:12], "bash", "-c", PATCH_B).returncode == 3
    b.files.write("p/uploaded", "hello\n")
    for state in ("running", "paused"):
        assert server.cli("diff", a.sandbox_id).splitlines() == CHANGES_A
        between = json.loads(server.cli("diff", "--json", b.sandbox_id, a.sandbox_id))
        names = [
            "before",
            "colour",
            "docs",
            "docs/old",
            "docs/old/notes",
            "main",
            "new\nline\x1b[2J",
            "run",
            "uploaded",
        ]
        assert [change["path"].removeprefix("/home/user/p/") for change in between] == names
        assert [entry["command"] for entry in history(server, a)] == [PROJECT, PATCH_A]
        failed, written = history(server, b, "--own")
        assert (failed["exitCode"], failed["user"], output_of(failed)) == (3, "user", "red \x1b]0;title\a \x9b\n")
        assert (written["kind"], written["paths"]) == ("write", ["p/uploaded"])
        for command in (["history"], ["history", "--json"], ["diff", "--patch"], ["diff", "--patch", "--json"]):
            shown = server.cli(*command, b.sandbox_id)
            assert "title" in shown
            assert not set(shown) & set("\x1b\a\x9b")
        assert state_of(server, a) == state_of(server, b) == state
        a.pause(), b.pause()

    patch = server.cli("diff", "--patch", "--path", "/home/user/p", a.sandbox_id) + "\n"
    assert server.run("exec", "-w", "/home/user/p", sandbox.sandbox_id, "git", "apply", typed=patch).returncode == 0
    assert server.cli("diff", sandbox.sandbox_id, a.sandbox_id) == "A /home/user/later"
    server.cli("cp", f"{a.sandbox_id}:p/after", str(tmp_path))
    assert (tmp_path / "after").read_text() == "moved\n"
    b.kill()
    assert server.cli("inspect", "-f", "{{.state}} {{.reason}}", b.sandbox_id) == "ended killed"
    assert len(history(server, b)) == 3


def test_output_that_nobody_listens_to_is_kept_for_the_history_and_for_the_next_client(server, sandbox):
    sh(sandbox, "mkfifo go")
    pid = spawn(sandbox, "read <go; echo missed; touch printed; read <go; echo late >&2; exit 4")
    sh(sandbox, "echo >go; until [ -e printed ]; do sleep 0.1; done")
    sandbox.pause()
    waiting = history(server, sandbox)[1]
    assert (waiting["running"], output_of(waiting)) == (True, "missed\n")
    handle = sandbox.connect().commands.connect(pid, timeout=PATIENCE, request_timeout=PATIENCE)
    assert next(iter(handle))[0] == "missed\n"
    handle.disconnect()
    sh(sandbox, "echo >go")
    ended = eventually(lambda: (entry := history(server, sandbox)[1]).get("exitCode") and entry, "it has ended")
    assert (ended["exitCode"], output_of(ended)) == (4, "missed\nlate\n")


@pytest.mark.slow
def test_a_command_that_prints_a_gibibyte_stays_within_the_limit(server, sandbox):
    spawn(sandbox, f"sleep 3; echo first; head -c {1024 * MIB} /dev/zero; echo last")
    entry = eventually(lambda: (e := history(server, sandbox)[0]).get("endedAt") and e, "it has ended", 4 * PATIENCE)
    text = output_of(entry)
    assert (entry["outputBytes"], text[:6], text[-5:]) == (1024 * MIB + 11, "first\n", "last\n")
    assert len(text) + sum(part.get("cutBytes", 0) for part in entry["output"]) == entry["outputBytes"]
    (file,) = (server.data_dir / "history").glob(f"*/*{sandbox.sandbox_id}*")
    assert file.stat().st_size < 16 * MIB


@pytest.mark.slow
def test_many_sandboxes_are_handled_by_their_labels(server):
    source = server.cli("run", "--label", "run=a b&c=%", "--memory", "384")
    server.cli("pause", source[:10])
    kids = server.cli("fork", source[:10], "-n", "3", "--label", "role=child").split()
    server.cli("label", kids[0][:10], "reward=1", "role-")
    assert server.cli("inspect", "-f", "{{.state}} {{.memoryMB}}", source) == "paused 384"
    assert len(server.cli("ls", "-q", "-f", "label=run=a b&c=%").split()) == 4
    _, row = server.cli("ls", "-f", "label=reward", "-L", "reward").splitlines()
    assert (row.split()[0], row.split()[-1]) == (kids[0], "1")
    assert sorted(server.cli("pause", "-f", "label=role=child").split()) == sorted(kids[1:])
    assert sorted(server.cli("rm", "-f", "state=paused", "-f", "label=role").split()) == sorted(kids[1:])
    for mistake in (
        ["rm"],
        ["rm", ""],
        ["rm", "-f", "label="],
        ["rm", "-f", "state=old"],
        ["rm", source, "-f", "label=a"],
    ):
        assert server.run(*mistake).returncode == 1
    server.cli("kill", kids[0][:10])
    assert "killed" in server.run("exec", kids[0], "true").stderr
    assert server.cli("ls", "-q") == source


@pytest.mark.slow
def test_cp_reads_a_snapshot_a_paused_disk_and_the_whole_root(server, sandbox, tmp_path):
    sh(sandbox, "echo unsynced >file")
    sandbox.pause()
    for flags in ([], ["--name", "kept:v1", "--disk-only", "--label", "step=1"]):
        snapshot = server.cli("snapshot", "create", sandbox.sandbox_id, *flags)
        server.cli("cp", f"{snapshot}:file", str(tmp_path / "file"))
        assert (tmp_path / "file").read_text() == "unsynced\n"
        assert server.cli("diff", sandbox.sandbox_id, snapshot, "--path", "/home") == ""
    assert state_of(server, sandbox) == "paused"
    sandbox.connect().pause(keep_memory=False)
    assert server.cli("diff", sandbox.sandbox_id) == "A /home/user/file"
    server.cli("cp", f"{sandbox.connect().sandbox_id}:/", str(tmp_path / "root"))
    assert (tmp_path / "root/home/user/file").exists()
    assert [*(tmp_path / "root/proc").iterdir(), *(tmp_path / "root/sys").iterdir()] == []


@pytest.mark.slow
def test_a_history_and_an_end_outlast_the_api_service(server):
    sandbox = server.create()
    spawn(sandbox, "until [ -e go ]; do sleep 0.2; done; echo after")
    server.crash()
    sh(sandbox, "touch go")
    eventually(lambda: output_of(history(server, sandbox)[0]) == "after\n", "the output is on record")
    sandbox.set_timeout(1)
    eventually(lambda: state_of(server, sandbox) == "ended", "its deadline has passed")
    server.crash()
    with pytest.raises(Exception, match="not found"):
        Sandbox.connect(sandbox.sandbox_id, **server.options)
    assert "removed at its deadline" in server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").body["message"]

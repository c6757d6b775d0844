"""What each earlier release has stored opens whole in this one. make test-upgrade runs this."""

import os
import subprocess
from pathlib import Path

import pytest
from building import build
from e2b import Sandbox, Template
from harness import fork, own_server, sh, spawn

RELEASES = sorted((Path(__file__).parents[1] / ".tools/released").iterdir())
COUNT = "n=0; while :; do n=$((n + 1)); echo $n >/tmp/count; sleep 0.2; done"


def fill(server):
    """Leave a paused sandbox, a snapshot of it and a built template."""
    sandbox = server.create(envs={"MINE": "yes"}, metadata={"made": "before"})
    sh(sandbox, "mkfifo /tmp/count; echo unsynced >file")
    spawn(sandbox, COUNT)
    assert sh(sandbox, "head -1 /tmp/count") == "1"
    sandbox.create_snapshot(name="counting")
    sandbox.pause()
    build_template(server)
    return sandbox.sandbox_id


def build_template(server):
    recipe = Template().from_template("base").run_cmd("echo built >mark")
    recipe = recipe.set_start_cmd("echo started >/dev/shm/up; sleep infinity", "test -e /dev/shm/up")
    _, log = build(recipe, "built", memory_mb=512, **server.options)
    return "\n".join(log)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_data_folder_of_a_release_opens_and_resumes(release, tmp_path):
    with own_server(set_up=False, programs=release) as server:
        files = Path(os.environ["AGENTENV_FILES"])
        subprocess.run([release / "agentenv", "setup", "--from", files], env=server.env, check=True)
        name, old_key = fill(server), server.env["E2B_API_KEY"]
        assert Path(f"/proc/{server.pid_of('store')}/exe").resolve().parent == release.resolve()
        server.stop()

        server.env["PATH"] = os.environ["PATH"]
        server.start()
        server.env["E2B_API_KEY"] = old_key
        assert Path(f"/proc/{server.pid_of('store')}/exe").resolve().parent != release.resolve()
        server.cli("fsck")
        assert server.listed()[name]["metadata"] == {"made": "before"}

        # The guests in these snapshots run the old agent.
        assert "A /home/user/file" in server.cli("diff", name, "base")
        assert "no longer stored" in server.run("diff", name).stderr
        server.cli("cp", f"{name}:file", str(tmp_path))
        assert (tmp_path / "file").read_text() == "unsynced\n"
        server.cli("export", "counting", f"oci:{tmp_path}/image")
        resumed = Sandbox.connect(name, timeout=3600, **server.options)
        for sandbox in (*fork(resumed, 1), resumed, server.create("counting")):
            assert sh(sandbox, "head -1 /tmp/count; cat file; echo $MINE").split() == ["2", "unsynced", "yes"]
        sh(sandbox, "echo recorded | tee new")
        assert "| recorded" in server.cli("history", sandbox.sandbox_id)
        assert server.cli("diff", sandbox.sandbox_id, "--path", "/home") == "A /home/user/new"
        resumed.pause()
        assert sh(resumed.connect(), "head -1 /tmp/count") == "3"
        assert sh(server.create("built"), "cat mark /dev/shm/up").split() == ["built", "started"]
        assert "CACHED The template has this build already" in build_template(server)

        # What the old agent has kept where containers' folders are now mounted stays in sight.
        sh(resumed, "mkdir -p /var/lib/docker; echo old >/var/lib/docker/mine; sync", user="root")
        assert "rebooted" in server.run("exec", "--user", "root", name, "reboot").stderr
        server.cli("resume", "--from-disk", name)
        assert sh(resumed, "cat /var/lib/docker/mine file; stat -fc %T /run").split() == ["old", "unsynced", "tmpfs"]

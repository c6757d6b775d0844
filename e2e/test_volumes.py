"""Volumes, as sandboxes and the content API see them."""

import os
import re
import signal
import uuid
from pathlib import Path

import pytest
from e2b import (
    CommandExitException,
    NotEnoughSpaceException,
    NotFoundException,
    SandboxException,
    Volume,
    VolumeException,
)
from harness import MIB, PATIENCE, eventually, fork, sh, spawn

AT = "/mnt/data"

# It keeps a file open, and appends each line that arrives at its pipe. The copy in /tmp says that the line is synced.
KEEPER = f"""
import os
with open("{AT}/log", "a") as log:
    log.write("unsynced\\n")
    log.flush()
    os.mkfifo("/tmp/lines")
    while True:
        line = open("/tmp/lines").read()
        log.write(line)
        log.flush()
        os.fsync(log.fileno())
        open("/tmp/kept", "w").write(line)
"""

LOCKS = f"""
import errno, fcntl, os, sqlite3, struct
f = open("{AT}/lock", "w")
query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
for attempt in (
    lambda: fcntl.flock(f, fcntl.LOCK_EX),
    lambda: fcntl.lockf(f, fcntl.LOCK_EX),
    lambda: fcntl.fcntl(f, fcntl.F_GETLK, query),
    lambda: sqlite3.connect("{AT}/plain.db").execute("create table t (x)"),
    lambda: sqlite3.connect("file:{AT}/shared.db?vfs=unix-dotfile", uri=True).execute("create table t (x)"),
):
    try:
        attempt()
        print("done")
    except OSError as e:
        print(errno.errorcode[e.errno])
    except sqlite3.Error:
        print("refused")
"""

# docs/volumes.md has this command.
LOCAL_LOCKS = f'sudo mount -t nfs -o "$(findmnt -no FS-OPTIONS {AT}),nolock" "$(findmnt -no SOURCE {AT})" {AT}'


@pytest.fixture
def new_volume(server):
    made = []

    def make(**options):
        reply = server.request("POST", "/volumes", {"name": f"test-{uuid.uuid4().hex[:8]}", **options})
        assert reply.status == 201, reply.body
        made.append(reply.body["volumeID"])
        return Volume.connect(made[-1])

    yield make
    server.kill_all()
    for volume_id in made:
        server.request("DELETE", f"/volumes/{volume_id}")


@pytest.fixture
def volume(new_volume):
    return new_volume()


def mounting(server, volume, **options):
    return server.create(volume_mounts={AT: volume.name}, **options)


def failure(sandbox, script, user=None):
    with pytest.raises(CommandExitException) as failed:
        sh(sandbox, script, user)
    return failed.value.stderr


def python(sandbox, program):
    sandbox.files.write("/tmp/program.py", program)
    return "python3 -IS /tmp/program.py"


def start_keeper(sandbox):
    spawn(sandbox, "exec " + python(sandbox, KEEPER))
    sh(sandbox, "until [ -p /tmp/lines ]; do sleep 0.1; done")


def keep(sandbox, line):
    sh(sandbox, f"echo {line} >/tmp/lines; until grep -qsx {line} /tmp/kept; do sleep 0.1; done")


def kill_volume_service(server):
    pid = server.pid_of("volumes")
    os.kill(pid, signal.SIGKILL)

    def replaced():
        try:
            return server.pid_of("volumes") != pid
        except OSError:
            return False

    eventually(replaced, "the volume service is back")


def test_two_sandboxes_and_the_content_api_see_each_others_writes(server, volume):
    a, b = mounting(server, volume), mounting(server, volume)
    assert sh(b, f"cd {AT}; ls -A; test -e note || echo absent") == "absent"
    sh(a, f"echo one >{AT}/note")
    assert sh(b, f"cd {AT}; ls; cat note; stat -c '%s %U %a' note").split("\n") == ["note", "one", "4 user 644"]
    assert volume.read_file("/note") == "one\n"

    # Neither the size nor the time of modification gives this change away.
    sh(a, f"cd {AT}; touch -r note /tmp/time; echo two >note; touch -r /tmp/time note")
    assert sh(b, f"cat {AT}/note") == "two"

    volume.write_file("/note", "three", force=True)
    volume.write_file("/deep/er/file", "four", force=True)
    assert sh(a, f"cd {AT}; cat note; echo more >>deep/er/file; stat -c ' %u' note") == "three 1000"
    sh(b, f"cd {AT}; mv deep moved; ln -s moved/er/file link; mkfifo pipe")
    assert sh(a, f"cd {AT}; echo again >>link; cat link").split() == ["fourmore", "again"]
    assert {e.name: e.type.value for e in volume.list("/")} == {
        "note": "file",
        "moved": "directory",
        "link": "symlink",
        "pipe": "unknown",
    }

    a.files.write(f"{AT}/uploaded/file", "five")
    assert b.files.read(f"{AT}/uploaded/file") == "five"
    assert [(e.name, e.owner) for e in b.files.list(f"{AT}/uploaded")] == [("file", "user")]
    with pytest.raises(SandboxException, match="network filesystem"):
        a.files.watch_dir(AT)
    volume.remove("/uploaded")
    assert not a.files.exists(f"{AT}/uploaded/file")

    sh(a, f"cd {AT}; umask 077; echo secret >private; mkdir closed; ln -s /etc/hostname out", "root")
    assert sh(b, f"cat {AT}/out") == "sandbox"
    assert volume.get_info("/out").target == "/etc/hostname"
    with pytest.raises(NotFoundException):
        volume.read_file("/out")
    for script in ("cat private", "echo x >>private", "cat <>private", "touch closed/x", "chmod 666 private"):
        assert "ermi" in failure(b, f"cd {AT}; {script}"), script
    assert volume.read_file("/private") == "secret\n"


@pytest.mark.firecracker
def test_a_mount_and_its_open_files_survive_a_pause_and_a_fork(server, volume):
    parent = mounting(server, volume)
    start_keeper(parent)
    (child,) = fork(parent, 1)
    assert volume.read_file("/log") == "unsynced\n"
    keep(child, "child")
    assert volume.read_file("/log") == "unsynced\nchild\n"
    child.pause()
    sh(parent, f"cd {AT}; mkdir moved; mv log moved/")
    keep(child.connect(), "resumed")
    keep(parent, "parent")
    assert volume.read_file("/moved/log").split() == ["unsynced", "child", "resumed", "parent"]

    # Both have come from one kernel, and so number their calls alike.
    twins = fork(parent, 2)
    assert [sh(twin, f"mkdir {AT}/claim 2>/dev/null && echo won || echo lost") for twin in twins] == ["won", "lost"]


def test_open_files_and_what_was_synced_survive_the_death_of_a_service(server, volume):
    sandbox = mounting(server, volume)
    start_keeper(sandbox)
    kill_volume_service(server)
    keep(sandbox, "first")
    server.crash()
    keep(sandbox, "second")
    sandbox.kill()
    kill_volume_service(server)
    assert volume.read_file("/log").split() == ["unsynced", "first", "second"]
    assert "Uid:\t0" not in Path(f"/proc/{server.pid_of('volumes')}/status").read_text()


@pytest.mark.slow
def test_git_and_a_build_work_and_locks_fail_at_once(server, volume):
    sandbox = mounting(server, volume)
    sh(
        sandbox,
        """set -e; git init -q --template= /tmp/origin; cd /tmp/origin
        cp -r /usr/lib/python3*/json .; rm -r json/__pycache__
        printf '#!/bin/sh\\npython3 -m zipapp json -m tool:main -o app.pyz\\n' >build
        chmod +x build; echo app.pyz >.gitignore
        git add .; git -c user.name=a -c user.email=a@example.com commit -qm first""",
    )
    sh(sandbox, f"git clone -q --template= /tmp/origin {AT}")
    built = sh(sandbox, f"set -e; cd {AT}; ./build; git fsck; echo [1] | python3 app.pyz")
    assert built.split() == ["[", "1", "]"]
    assert sh(sandbox, f"git -C {AT} status --porcelain") == ""
    assert sh(sandbox, f"cp /bin/echo {AT}; {AT}/echo runs") == "runs"

    assert sh(sandbox, python(sandbox, LOCKS)).split() == ["ENOLCK", "ENOLCK", "EIO", "refused", "done"]
    assert sh(sandbox, f"{LOCAL_LOCKS}; flock {AT}/lock echo locked") == "locked"


def test_a_full_volume_gives_enospc(server, new_volume):
    volume = new_volume(sizeMB=4)
    sandbox = mounting(server, volume)
    sh(sandbox, f"head -c {3 * MIB} /dev/zero >{AT}/large")
    assert sh(sandbox, f"df -B1 --output=size,used {AT} | tail -1").split() == [str(4 * MIB), str(3 * MIB)]
    with pytest.raises(VolumeException, match="full"):
        volume.write_file("/large", bytes(2 * MIB), force=True)
    assert volume.get_info("/large").size == 3 * MIB
    assert "No space left" in failure(sandbox, f"head -c {2 * MIB} /dev/zero >{AT}/more")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write(f"{AT}/more", bytes(2 * MIB))
    assert "No space left" in failure(sandbox, f"cd {AT}; touch $(seq 300)")
    sh(sandbox, f"cd {AT}; rm large; head -c {2 * MIB} /dev/zero >again")


@pytest.mark.slow
def test_a_sandbox_from_a_snapshot_has_only_the_mounts_that_it_was_given(server, new_volume):
    first, second = new_volume(), new_volume()
    second.write_file("/name", "second")
    source = mounting(server, first)
    holder = spawn(source, f"echo first >{AT}/name; exec sleep 10000 <{AT}/name")
    eventually(lambda: first.exists("/name") and first.read_file("/name"), "the file is written")
    snapshot = source.create_snapshot(request_timeout=PATIENCE).snapshot_id

    bare = server.create(snapshot)
    assert sh(bare, f"ls -A {AT}; grep -c ' nfs ' /proc/mounts; true") == "0"
    assert re.search("Stale|Input/output", failure(bare, f"cat /proc/{holder}/fd/0"))
    other = mounting(server, second, template=snapshot)
    assert sh(other, f"cat {AT}/name") == "second"
    assert re.search("Stale|Input/output", failure(other, f"echo spoiled >/proc/{holder}/fd/0"))
    assert (first.read_file("/name"), second.read_file("/name")) == ("first\n", "second")

    with pytest.raises(SandboxException, match=r"400.*cannot be made a folder"):
        server.create(volume_mounts={"/etc/hostname": first.name})


@pytest.mark.docker
def test_a_service_of_systemd_sees_a_mount_in_a_fork_too(server, volume):
    (child,) = fork(mounting(server, volume, template="docker"), 1)
    sh(child, f"systemd-run --wait -p PrivateTmp=yes sh -c 'cat /proc/1/comm >{AT}/init'", "root")
    assert volume.read_file("/init") == "systemd\n"


@pytest.mark.slow
def test_a_volume_that_does_not_answer_holds_up_only_those_who_use_it(server, volume):
    sandbox = mounting(server, volume)
    start_keeper(sandbox)
    pid = server.pid_of("volumes")
    os.kill(pid, signal.SIGSTOP)
    try:
        spawn(sandbox, "echo waited >/tmp/lines")
        spawn(sandbox, f"ls {AT}")
        (child,) = fork(sandbox, 1)
        sandbox.pause()
        assert sh(sandbox.connect(), "echo awake") == "awake"
        assert eventually(sandbox.get_metrics, "there are metrics")
        sh(child, "echo own >~/file")
        child.pause(keep_memory=False)
    finally:
        os.kill(pid, signal.SIGCONT)
    keep(sandbox, "after")
    assert sh(child.connect(), f"cat ~/file {AT}/log").split() == ["own", "unsynced", "waited", "after"]


@pytest.mark.slow
def test_the_mount_of_a_deleted_volume_fails_at_once(server, volume):
    sandbox = mounting(server, volume)
    sh(sandbox, f"echo x >{AT}/file")
    Volume.destroy(volume.volume_id)
    assert "Stale file handle" in failure(sandbox, f"cat {AT}/file")


@pytest.mark.slow
def test_what_is_done_again_after_a_rollback_does_not_pass_for_a_repeat(server, volume):
    sandbox = mounting(server, volume)
    sandbox.create_snapshot(request_timeout=PATIENCE)
    for _ in range(3):
        server.cli("rollback", sandbox.sandbox_id)
        sh(sandbox, f"mkdir {AT}/again")
        volume.remove("/again")


@pytest.mark.slow
def test_several_mounts_come_back_at_a_start_from_disk(server, new_volume):
    one, two = new_volume(), new_volume()
    sandbox = server.create(volume_mounts={"/srv/a b": one.name, "/srv/two": two.name, AT: two.name})
    sh(sandbox, "echo one >'/srv/a b/file'; echo two >/srv/two/file")
    sandbox.pause(keep_memory=False)
    assert sh(sandbox.connect(), f"cat /srv/*/file {AT}/file").split() == ["one", "two", "two"]
    sh(sandbox, LOCAL_LOCKS)
    bare = server.create(sandbox.create_snapshot(request_timeout=PATIENCE).snapshot_id)
    assert sh(bare, "grep -c ' nfs ' /proc/mounts; true") == "0"


@pytest.mark.slow
def test_a_large_folder_and_a_large_file_are_whole(server, volume):
    a, b = mounting(server, volume), mounting(server, volume)
    sh(a, f"cd {AT}; mkdir many; cd many; seq -f 'a-rather-long-name-%g' 1500 | xargs touch")
    assert sh(b, f"ls {AT}/many | sort -u | wc -l") == "1500"
    assert len(volume.list("/many")) == 1500
    digest = sh(a, f"head -c {64 * MIB} /dev/urandom | tee {AT}/large | md5sum")
    assert sh(b, f"md5sum <{AT}/large; rm -r {AT}/many {AT}/large; ls -A {AT}") == digest
    assert sh(a, f"df -B1 --output=used {AT} | tail -1") == "0"

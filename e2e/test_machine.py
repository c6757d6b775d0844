"""A guest is the Linux machine that programs expect."""

import pytest
from e2b import PtySize
from harness import PATIENCE, count, eventually, sh, spawn


def test_a_command_ends_though_it_has_left_a_server_behind(sandbox):
    script = "cd /tmp && nohup python3 -m http.server >log 2>&1 & (while sleep 0.2; do echo; done) & echo started"
    assert sandbox.commands.run(script, timeout=5).stdout.startswith("started")
    # The second child keeps the command's output open, and would die of a closed pipe.
    sh(sandbox, "sleep 5; until curl -sfo /dev/null localhost:8000; do sleep 0.2; done; pgrep -f 'while [s]leep'")


def test_a_kill_ends_pipelines_and_jobs_but_not_daemons(sandbox):
    def sleepers():
        return sorted(sh(sandbox, "pgrep -ax sleep | cut -d' ' -f3").split())

    pid = spawn(sandbox, "setsid sleep 903 & set -m; sleep 902 & sleep 900 | sleep 901")
    eventually(lambda: sleepers() == ["900", "901", "902", "903"], "all have started")
    assert sandbox.commands.kill(pid)
    eventually(lambda: sleepers() == ["903"], "only the daemon is left")


@pytest.mark.firecracker
def test_what_docker_and_debian_give_a_process(sandbox):
    for script, want in {
        "socat TCP-LISTEN:80 SYSTEM:'echo served' & socat -u TCP:localhost:80,retry=99,interval=0.2 -": "served",
        "setpriv --no-new-privs ping -qc1 127.0.0.1 | grep -o '1 received'": "1 received",
        "unshare -Ur id -u": "0",
        "ulimit -u; cat /proc/sys/kernel/pid_max; echo $HOSTNAME": "unlimited 4194304 sandbox",
        "stat -fc %T /run /run/lock /dev/shm /dev/mqueue /sys/fs/bpf": "tmpfs tmpfs tmpfs mqueue bpf_fs",
        "findmnt -no PROPAGATION /; grep -c ' / overlay' /etc/mtab": "shared 1",
        "grep -owE 'cpuset|cpu|io|memory|pids' /sys/fs/cgroup/cgroup.subtree_control": "cpuset cpu io memory pids",
        "truncate -s 8M image; /sbin/mkfs.ext4 -q image; sudo mount -o loop image /mnt; ls /mnt": "lost+found",
    }.items():
        assert " ".join(sh(sandbox, script).split()) == want, script
    overlay = """cd /var/lib/docker; mkdir upper work root
    mount -t overlay -o lowerdir=/usr,upperdir=upper,workdir=work overlay root
    mkdir root/old; ln -s . root/usr
    unshare -m sh -ec 'cd root; pivot_root . old; ls -d /old/home'"""
    assert sh(sandbox, f"set -e; {overlay}", user="root") == "/old/home"


def test_a_backspace_erases_a_whole_character(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    sandbox.pty.send_stdin(terminal.pid, b"exec cat >typed\n")
    eventually(lambda: sandbox.files.exists("typed"), "cat reads")
    sandbox.pty.send_stdin(terminal.pid, "aé\x7fb\n\x04".encode())
    terminal.wait()
    assert sandbox.files.read("typed", format="bytes") == b"ab\n"


def test_files_and_folders_move_between_filesystems(sandbox):
    sandbox.files.write("/dev/shm/file", "one", metadata={"kept": "yes"})
    sandbox.files.write("/dev/shm/folder/inner", "two")
    assert sandbox.files.rename("/dev/shm/file", "file").metadata == {"kept": "yes"}
    sandbox.files.rename("/dev/shm/folder", "folder")
    assert sh(sandbox, "cat file folder/inner; stat -c %U folder/inner; ls -A /dev/shm") == "onetwouser"


ODD_NAMES = [
    'say "hi"',
    "a\\b\\",
    "two\nlines\r",
    "tab\there",
    "50%25 + %zz",
    "q?x=1&y#z",
    "$(id);'`|*",
    " é 漢 ",
    "-rf",
]


def test_names_arrive_as_they_were_given(sandbox):
    files = sandbox.files
    files.make_dir("odd")
    watch = files.watch_dir("odd")
    files.write_files([{"path": f"odd/{name}", "data": name} for name in ODD_NAMES])
    assert {event.name for event in watch.get_new_events()} == set(ODD_NAMES)
    assert sorted(entry.name for entry in files.list("odd")) == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert (files.read(f"odd/{name}"), files.get_info(f"odd/{name}").name) == (name, name)
        assert files.make_dir(f"more/{name}")
        assert files.write(f"more/{name}/{name}", "x").path == f"/home/user/more/{name}/{name}"
        assert files.rename(f"odd/{name}", f"more/{name}/moved{name}").name == f"moved{name}"
        files.remove(f"more/{name}")
    assert sh(sandbox, "find odd more") == "odd\nmore"


def test_a_start_from_disk_leaves_nothing_of_the_last_boot(sandbox):
    kept = "/tmp/mine /var/lib/docker/mine"
    cleared = "/run/daemon.pid /var/run/other.pid /run/lock/daemon /dev/shm/daemon /dev/mqueue/daemon /tmp/.X0-lock"
    sh(sandbox, f"touch {kept} {cleared}", user="root")
    sandbox.pause(keep_memory=False)
    assert sh(sandbox.connect(), f"ls {kept} {cleared} 2>/dev/null; true", user="root").split() == kept.split()


def test_a_poll_right_after_a_write_has_its_event(sandbox):
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched")
    spawn(sandbox, "for i in 1 2 3; do sha256sum /dev/zero & done; wait")
    for n in range(count(30, 200)):
        sandbox.files.write(f"watched/{n}", "x")
        assert str(n) in [event.name for event in watch.get_new_events()]

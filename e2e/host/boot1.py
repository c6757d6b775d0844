"""The first boot: installing."""

import fcntl
import subprocess

from appliance import FIRECRACKER, PAYLOAD, SETTINGS, host, installed, main_job, note_variables, show


def install(tmp_path, settings):
    """Installs as if another apt were at work, which ends only once ours waits for it."""
    (tmp_path / "config.toml").write_text(settings)
    command = [PAYLOAD / "scripts/install", "--config", tmp_path / "config.toml", PAYLOAD / "dist/0.0.1.deb"]
    said = ""
    with open("/var/lib/dpkg/lock-frontend", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
            for line in script.stderr:
                said += line
                if "Waiting for cache lock" in line:
                    lock.close()
            printed = script.stdout.read()
    return subprocess.CompletedProcess(command, script.returncode, printed, said)


def test_a_mistake_in_the_settings_stops_it_before_anything_is_installed(tmp_path):
    done = install(tmp_path, "\nlisten_on = 1")
    assert done.returncode == 1
    assert "line 2: there is no setting listen_on" in done.stderr
    host("! dpkg -s agentenv 2>/dev/null; test ! -e /etc/agentenv")


def test_installing(tmp_path):
    done = install(tmp_path, SETTINGS)
    assert done.returncode == 0, done.stderr + host("journalctl -u 'agentenv*' -n 60")
    # It shows what systemctl status does.
    assert "Making the template base" in done.stderr
    assert f"set up, on {'Firecracker' if FIRECRACKER else 'QEMU'}" in host("systemctl status agentenv-setup")
    assert show("agentenv.socket", "UnitFileState") == "enabled"
    note_variables(done.stdout)


def test_the_main_job():
    main_job(installed())


def test_the_units_are_sound():
    assert host("systemd-analyze verify $(dpkg -L agentenv | grep /systemd/system/) 2>&1") == ""
    assert host("systemctl list-units --failed --no-legend 'agentenv*'") == ""


def test_the_helpers_have_given_up_root():
    for role in ("store", "images", "volumes", "egress"):
        pid = show(f"agentenv-{role}", "MainPID")
        assert host(f"ps -o user:32= -p {pid}") == f"agentenv-{role}"
        assert host(f"grep -h CapPrm /proc/{pid}/task/*/status | sort -u").split() == ["CapPrm:", "0" * 16]

"""Setup as a new host runs it: in its confined unit, from Debian's archive, which only a proxy reaches."""

from pathlib import Path

from appliance import PAYLOAD, SETTINGS, host, installed, main_job, note_variables
from harness import sh
from replay import proxy

KERNELS = Path("/var/lib/agentenv/kernels")


def test_installing_behind_the_proxy_of_apt(tmp_path):
    settings = tmp_path / "config.toml"
    settings.write_text(SETTINGS.replace("setup.files", "#setup.files"))
    with proxy(PAYLOAD / "cache/archive") as url:
        Path("/etc/apt/apt.conf.d/95proxy").write_text(f'Acquire::http::Proxy "{url}";\n')
        note_variables(host(f"{PAYLOAD}/scripts/install --config {settings} {PAYLOAD}/dist/0.0.1.deb"))
    assert "Fetching the base system" in host("journalctl -u agentenv-setup")
    server = installed()
    main_job(server)
    assert url not in sh(server.create(), "apt-config dump; env")


def test_a_new_kernel_replaces_the_old_one_and_a_paused_sandbox_goes_on(tmp_path):
    sandbox = installed().create()
    sh(sandbox, "echo kept >/dev/shm/word")
    sandbox.pause()
    (old,) = KERNELS.iterdir()
    # Packed again, it is another package.
    host(f"""cd {tmp_path}; cp -rs {PAYLOAD}/cache/files files; dpkg-deb -R files/kernel.deb kernel; rm files/kernel.deb
        dpkg-deb -Znone -b kernel files/kernel.deb; agentenv setup --from files""")
    (new,) = KERNELS.iterdir()
    assert new != old
    assert sh(sandbox.connect(), "cat /dev/shm/word; sudo modprobe dummy") == "kept"

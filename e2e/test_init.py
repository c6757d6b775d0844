"""An image's entrypoint, on real guests."""

import pytest
from e2b import SandboxException
from harness import eventually, fork, sh
from images import DIRECTORY, Image, busybox, layer, symlink

SECOND = 10**9


def app(*members, **config):
    tools = [(f"bin/{name}", None, symlink("busybox")) for name in ("sh", "cat", "sleep", "id", "stat", "su", "ls")]
    return Image(layer(("bin/busybox", busybox(), {}), *tools, *members), config=config)


@pytest.mark.firecracker
def test_a_template_is_captured_once_its_entrypoint_is_healthy(server, tmp_path):
    script = 'sleep 2; echo "$0 $(id -u) $PWD $WORD $$" >/run/app/up; while sleep 1; do echo tick; done'
    image = app(
        ("run/app", None, DIRECTORY | {"uid": 7}),
        ("var/lib/docker/seed", b"from the image", {"uid": 7}),
        Entrypoint=["sh", "-c", script],
        Cmd=["argument"],
        User="7",
        WorkingDir="/srv",
        Healthcheck={"Test": ["CMD-SHELL", "cat /run/app/up"], "Interval": 100 * SECOND},
    )
    server.cli("pull", image.as_layout(tmp_path), "--name", "app", "--init", "entrypoint")
    try:
        sandbox = server.create("app")
        (entrypoint,) = sandbox.commands.list()
        assert (entrypoint.tag, sh(sandbox, "cat /run/app/up")) == ("entrypoint", f"argument 7 /srv  {entrypoint.pid}")
        assert sh(sandbox, "cat /var/lib/docker/seed; stat -c ' %u' /var/lib/docker/seed") == "from the image 7"
        (child,) = fork(sandbox, 1)
        eventually(lambda: "entrypoint: tick" in server.cli("logs", child.sandbox_id), "the child logs its output")

        told = server.cli("run", "--init", "entrypoint", "--env", "WORD=given", "app", "--", "cat", "/run/app/up")
        assert "/srv given" in told
        assert server.cli("run", "--init", "none", "app", "--", "ls", "/run/app") == ""
    finally:
        server.kill_all()
        server.cli("template", "rm", "app")


def test_an_entrypoint_that_fails_is_reported_with_its_output(server, registry):
    reference = app(Cmd=["sh", "-c", "echo PASSWORD is not set >&2; exit 3"]).push(registry.address, "failing")
    with pytest.raises(SandboxException, match=r"(?s)exit status 3.*PASSWORD is not set"):
        server.create(reference, metadata={"agentenv.init": "entrypoint"})
    with pytest.raises(SandboxException, match="install its package systemd"):
        server.create(reference, metadata={"agentenv.init": "systemd"})

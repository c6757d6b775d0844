"""A sandbox's files as an OCI image."""

import json
import urllib.request

import pytest
from harness import PATIENCE, sh
from images import OCI, Image, hard_link, layer, tools_layer

TOOLS = "sh", "cat", "chmod", "chown", "find", "ln", "md5sum", "mkdir", "mkfifo", "mv", "rm", "sort", "stat", "touch"
FILES = layer(
    *((f"app/{name}", name.encode(), {}) for name in ("kept", "edited", "gone/deep/file", "moved/in/file", "anew/old")),
    ("app/linked", b"one", {}),
    ("app/elsewhere/alias", None, hard_link("app/linked")),
)
CHANGES = """cd /app; echo more >>edited; rm -r gone anew; mkdir anew; touch anew/new; mv moved renamed
echo two >>linked; echo x >'new
line'; chmod 4750 kept; chown 7:8 edited; ln -s nowhere link; ln edited twin; mkfifo pipe"""
TREE = """cd /app; find . ! -type d -exec stat -c '%n %F %a %u:%g %h %s %Y' {} + | sort
find . -type d -exec stat -c '%n %a %u:%g' {} + | sort; find . -type f -exec md5sum {} + | sort"""


def in_root(server, sandbox_id, script):
    return server.cli("exec", "-n", "-u", "root", sandbox_id, "sh", "-ec", script)


def changed_sandbox(server, registry):
    config = {"Env": ["PATH=/bin", "FROM=image"], "WorkingDir": "/app", "Cmd": ["cat", "edited"]}
    base = Image(tools_layer(*TOOLS), FILES, config=config)
    name = server.cli("run", "-e", "TOKEN=private", base.push(registry.address, "base"))
    in_root(server, name, CHANGES)
    return base, name, in_root(server, name, TREE)


@pytest.mark.firecracker
def test_an_export_that_is_imported_again_has_the_same_tree(server, bare_registry, tmp_path):
    base, name, tree = changed_sandbox(server, bare_registry)
    server.cli("export", name, f"oci:{tmp_path}/image")
    server.cli("pull", f"oci:{tmp_path}/image", "--name", "again")
    assert in_root(server, server.cli("run", "again"), TREE) == tree
    assert "exists already" in server.run("export", name, f"oci:{tmp_path}/image").stderr
    assert "must be oci:DIR" in server.run("export", name, "folder").stderr

    server.cli("pause", name)
    server.cli("export", name, f"{bare_registry.address}/exported:1")
    assert server.listed()[name]["state"] == "paused"

    def fetch(path):
        url = f"http://{bare_registry.address}/v2/exported/{path}"
        with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": OCI + "manifest.v1+json"})) as reply:
            return json.load(reply)

    manifest = fetch("manifests/1")
    assert manifest["layers"][:-1] == [Image.describe("layer.v1.tar+gzip", it.blob) for it in base.layers]
    config = fetch("blobs/" + manifest["config"]["digest"])["config"]
    assert (config["Env"], config["Cmd"]) == (["PATH=/bin", "FROM=image"], ["cat", "edited"])
    server.kill_all()
    server.cli("template", "rm", "again")
    server.cli("cache", "clear", "--indexes")


@pytest.mark.docker
def test_docker_runs_an_export_with_the_same_tree(server, registry, tmp_path):
    _, name, tree = changed_sandbox(server, registry)
    snapshot = server.cli("snapshot", "create", name)
    server.cli("export", snapshot, f"docker-archive:{tmp_path}/image.tar", "--tag", "mine:1")
    machine = server.create("docker")
    machine.files.write("image.tar", (tmp_path / "image.tar").read_bytes(), request_timeout=PATIENCE)
    machine.files.write("tree.sh", TREE)
    sh(machine, "docker load -i image.tar")
    assert sh(machine, "docker run --rm -i --network none mine:1 sh -e <tree.sh") == tree
    assert sh(machine, "docker run --rm --network none mine:1") == "editedmore"

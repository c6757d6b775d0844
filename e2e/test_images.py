"""What a sandbox gets from its image."""

import random
import subprocess
import tarfile

import pytest
from e2b import PtySize
from harness import PATIENCE, eventually, fork, sh
from images import DIRECTORY, Image, bash_layer, busybox, digest, guest_file, hard_link, layer, packed, symlink

CONFIG = {"Env": ["PATH=/opt/bin:/bin:/usr/bin", "FLAVOUR=small"], "WorkingDir": "/app"}


def small(**config):
    links = ((f"data/link{n}", None, hard_link("data/original")) for n in range(100))
    return Image(
        bash_layer(),
        layer(
            ("data/original", b"first", {"uid": 1234, "mode": 0o4750}),
            *links,
            *((name, b"x", {}) for name in ("tree/deleted", "tree/opaque/old", "tree/replaced/old")),
        ),
        layer(
            ("data/link7", b"second", {}),
            ("tree/.wh.deleted", None, {}),
            ("tree/opaque/new", b"x", {}),
            ("tree/opaque/.wh..wh..opq", None, {}),
            ("tree/replaced", None, symlink("opaque")),
        ),
        **{"config": CONFIG, **config},
    )


@pytest.mark.parametrize("form", ["layout", "archive", "registry"])
def test_pull(server, form, tmp_path, registry):
    """Hard links, whiteouts, and a WORKDIR that no layer makes."""

    def stored():
        server.cli("cache", "clear", "--indexes")
        return sorted(path.name for path in (server.data_dir / "images").glob("*/*/*"))

    before, image = stored(), small()
    if form == "registry":
        reference = image.push(registry.address, "tests/small")
    else:
        reference = image.as_layout(tmp_path / "layout") if form == "layout" else image.as_archive(tmp_path)
    server.cli("pull", reference, "--name", "Small:v1", "--disk", "512")

    sandbox = server.create("small:v1")
    assert sh(sandbox, "echo $FLAVOUR $PWD; id -un").split() == ["small", "/app", "user"]
    facts = sh(sandbox, "cd /data; stat -c '%i %h %u %a' original link*", user="root").split("\n")
    assert (facts.count(facts[0]), facts[0].split()[1:]) == (100, ["100", "1234", "4750"])
    assert sh(sandbox, "cd /data; stat -c %h link7; cat link6 link7", user="root") == "1\nfirstsecond"
    assert sh(sandbox, "cd /tree; echo * */*; stat -c %F replaced").split("\n") == [
        "opaque replaced opaque/new replaced/new",
        "symbolic link",
    ]
    assert sh(sandbox, "echo more >>/data/link1; cat /data/original", user="root") == "firstmore"
    assert 400 << 20 < int(sh(sandbox, "echo $(($(stat -fc '%b * %S' /)))")) <= 512 << 20

    sandbox.kill()
    assert server.request("DELETE", "/templates/default/small").status == 204
    eventually(lambda: stored() == before, "the image has been collected")


def test_the_images_variables_reach_commands_and_terminals(server, registry):
    def check(sandbox):
        assert sh(sandbox, "echo $FLAVOUR $PATH") == "small /opt/bin:/bin:/usr/bin"
        terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE), []
        sandbox.pty.send_stdin(terminal.pid, b"echo $FLAVOUR=$PATH; exit\n")
        terminal.wait(on_pty=shown.append)
        assert b"small=/opt/bin:/bin:/usr/bin" in b"".join(shown)

    reference = small().push(registry.address, "tests/small")
    sandbox = server.create(reference)
    assert sandbox.get_info().name == reference
    check(sandbox)
    sandbox.pause()
    check(sandbox.connect())
    check(fork(sandbox, 1)[0])


@pytest.mark.parametrize("shell", ["busybox", "none"])
def test_commands_run_without_bash(server, registry, shell):
    own = [("bin/busybox", busybox(), {}), ("bin/sh", None, symlink("busybox"))] if shell == "busybox" else []
    script = ("script", b"#!/bin/sh\necho ran", {})
    image = Image(layer(*own, script, ("etc/apt/sources.list", b"deb broken", {})))
    sandbox = server.create(image.push(registry.address, "tests/bare"))
    assert sh(sandbox, "/script | tr a-z A-Z; whoami").split() == ["RAN", "user"]


def test_sizes_are_chosen_in_the_request(server, registry):
    reference = small().push(registry.address, "tests/small")
    for template in (reference, "base"):
        sandbox = server.create(template, metadata={"agentenv.disk_mib": "300"})
        assert 200 << 20 < int(sh(sandbox, "echo $(($(stat -fc '%b * %S' /)))")) <= 300 << 20
    snapshot = sandbox.create_snapshot().snapshot_id
    refusal = server.request("POST", "/sandboxes", {"templateID": snapshot, "diskSizeMB": 400})
    assert (refusal.status, "cannot be resized" in refusal.body["message"]) == (400, True)


@pytest.mark.slow
def test_another_size_boots_one_blank_for_all_images(server, registry):
    def start(name):
        reference = Image(layer((name, b"", {}))).push(registry.address, name)
        captures = server.status()["store"]["captures"]
        sandbox = server.create(reference, metadata={"agentenv.cpus": "1", "agentenv.memory_mib": "256"})
        assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb, sh(sandbox, "nproc")) == (1, 256, "1")
        return server.status()["store"]["captures"] - captures

    assert [start("first"), start("second")] == [2, 1]


def test_a_failed_pull_says_why_and_keeps_the_old_template(server, tmp_path, registry):
    def refusal(reference, *flags):
        done = server.run("pull", reference, "--name", "base", *flags)
        assert done.returncode == 1
        return done.stderr

    good = small().as_layout(tmp_path / "good")
    assert "no such file" in refusal("oci:/nowhere")
    assert "not an image reference" in refusal("not a reference")
    assert "does not have it" in refusal(f"{registry.address}/tests/absent:1")
    assert "memory size 100" in refusal(good, "--memory", "100")
    assert "linux/arm64" in refusal(small(architecture="arm64").as_layout(tmp_path / "arm"))
    forged = small(rootfs={"type": "layers", "diff_ids": [digest(b"a")] * 3})
    assert "but the image says" in refusal(forged.as_layout(tmp_path / "forged"))
    assert "but the image says" in refusal(forged.push(registry.address, "forged"))
    assert "'ghost'" in refusal(small(config={"User": "ghost"}).as_layout(tmp_path / "ghost"))
    assert server.request("POST", "/sandboxes", {"templateID": f"{registry.address}/absent"}).status == 404
    assert server.cli("run", "--", "git", "--version").startswith("git version")


@pytest.mark.images
def test_owners_and_extended_attributes(server, registry):
    net_raw = "\x01\0\0\x02\0\x20" + "\0" * 14
    xattrs = {"SCHILY.xattr.security.capability": net_raw, "SCHILY.xattr.user.note": "kept"}
    extra = layer(
        ("home/app", None, DIRECTORY | {"uid": 1000, "gid": 1000, "mode": 0o700}),
        ("tool", b"x", {"mode": 0o4755, "pax_headers": xattrs}),
    )
    image = Image(packed(guest_file("base.tar").read_bytes(), level=0), extra)
    sandbox = server.create(image.push(registry.address, "tests/attributes"))
    assert sh(sandbox, "stat -c '%u %a' /home/app /tool").split("\n") == ["1000 700", "0 4755"]
    show = "import os; print(*(os.getxattr('/tool', name).hex() for name in sorted(os.listxattr('/tool'))))"
    assert sh(sandbox, f'python3 -c "{show}"').split() == [net_raw.encode().hex(), b"kept".hex()]


def random_layers(rng):
    """Layers below /t that replace, hide and link to what the lower ones have."""
    kinds = {"t": "dir"}

    def remove(gone):
        for name in [name for name in kinds if gone(name)]:
            del kinds[name]

    for _ in range(rng.randint(2, 6)):
        members = [("t", None, DIRECTORY)]
        for name in rng.sample(sorted(kinds), len(kinds) // 8):
            parent, _, base = name.rpartition("/")
            if kinds.get(name) == "dir" and rng.random() < 0.5:
                members.append((f"{name}/.wh..wh..opq", None, {}))
                remove(lambda other, name=name: other.startswith(name + "/"))
            elif name in kinds and parent and not any(m[0].startswith(name + "/") for m in members):
                members.append((f"{parent}/.wh.{base}", None, {}))
                remove(lambda other, name=name: f"{other}/".startswith(name + "/"))
        for _ in range(rng.randint(10, 80)):
            parent = rng.choice([name for name in kinds if kinds[name] == "dir"])
            name = f"{parent}/{rng.choice(['a', 'b', 'c', 'd', '!', 'é ü', 'n' * 150])}"
            if len(name) > 900 or any(f"{m[0]}/".startswith(name + "/") for m in members):
                continue
            kind = rng.choice(["dir", "dir", "file", "file", "file", "link", "link", "symlink", "fifo", "device"])
            if kind != "dir" or kinds.get(name) != "dir":
                remove(lambda other, name=name: f"{other}/".startswith(name + "/"))
            files = [other for other in kinds if kinds[other] == "file"]
            attributes = {"mode": rng.randrange(0o10000), "mtime": rng.randrange(1 << 31)}
            attributes |= {"uid": rng.choice([0, 1000, 70000]), "gid": rng.choice([0, 5])} | {
                "dir": DIRECTORY,
                "link": hard_link(rng.choice(files)) if files else {},
                "symlink": symlink(rng.choice(["a", "../b", "/t", "x" * 200])),
                "fifo": {"type": tarfile.FIFOTYPE},
                "device": {"type": tarfile.CHRTYPE, "devmajor": rng.randint(1, 500), "devminor": rng.randrange(70000)},
            }.get(kind, {})
            size = rng.choice([0, 1, 4096, 5000, 1_500_000]) if kind == "file" else 0
            members.append((name, rng.randbytes(size), attributes))
            kinds[name] = "file" if kind == "link" else kind
        yield layer(*members)


@pytest.mark.images
@pytest.mark.parametrize("seed", range(8))
def test_the_tree_is_the_one_that_umoci_unpacks(server, registry, tmp_path, seed):
    describe = """{
        find t -type d -exec stat -c '%n %f %u %g' {} +
        find t ! -type d -exec stat -c '%N %f %u %g %s %h %t %T %Y' {} +
        find t -type f -exec md5sum {} +
    } | sort"""
    image = Image(layer(("bin/sh", busybox(), {})), *random_layers(random.Random(seed)))
    image.as_layout(tmp_path / "layout")
    subprocess.run(["umoci", "raw", "unpack", "--image", tmp_path / "layout", tmp_path / "root"], check=True)
    unpacked = subprocess.check_output(["bin/sh", "-c", describe], cwd=tmp_path / "root", text=True, env={})
    assert len(unpacked.splitlines()) > 10

    reference = image.push(registry.address, "tests/random")
    sandbox = server.create(reference)
    server.cli("cache", "clear")
    assert sh(sandbox, f"cd /; {describe}", user="root").splitlines() == unpacked.splitlines()

"""The CLI, and the templates that agentenv pull makes."""

import gzip
import hashlib
import io
import json
import re
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

import pytest
from harness import eventually, sh

REPO = Path(__file__).parent.parent


def test_a_sandbox_from_start_to_finish(server):
    name = server.cli("run", "--env", "A=b=c")
    assert server.cli("exec", name, "sh", "-c", 'echo "$A" "$0" | tee note', "$(x) --flag") == "b=c $(x) --flag"
    done = server.run("exec", "--user", "root", "--workdir", "/tmp", name, "--", "sh", "-c", "id -un; pwd >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "root\n", "/tmp\n")
    assert "not found in PATH" in server.run("exec", name, "no-such-program").stderr

    server.cli("pause", name)
    assert re.search(rf"^{name} +paused +base +2 +512 MiB", server.cli("ls"), re.MULTILINE)
    assert f"agentenv resume {name}" in server.run("exec", name, "true").stderr
    server.cli("resume", name)
    children = server.cli("fork", name, "-n", "2").split()
    assert [server.cli("exec", child, "cut", "-c1-3", "note") for child in children] == ["b=c"] * 2
    assert {s["sandboxID"]: s.get("parentID") for s in json.loads(server.cli("ls", "--json"))} == {
        name: None,
        **dict.fromkeys(children, name),
    }
    done = server.run("rm", name, "nosuchsandbox", *children)
    assert (done.returncode, "nosuchsandbox" in done.stderr) == (1, True)
    assert server.run("run", "--", "sh", "-c", "exit 3").returncode == 3
    assert server.cli("ls", "--quiet") == ""


def test_doctor(server):
    report = server.cli("doctor")
    assert re.search(r"ok +VMM: (QEMU|Firecracker)", report)
    assert re.search(r"ok +supervisor: (plain|systemd)", report)


def test_with_server_passes_on_input_and_status_and_leaves_nothing():
    script = 'read -r line; echo "$line"; echo "$AGENTENV_DATA_DIR"; agentenv run >/dev/null; exit 42'
    done = subprocess.run(
        [REPO / "scripts/with-server", "sh", "-c", script], input="typed\n", capture_output=True, text=True, check=False
    )
    typed, data_dir = done.stdout.split()
    assert (done.returncode, typed) == (42, "typed")
    assert not Path(data_dir).parent.exists()
    assert not [p for p in Path("/proc").glob("[0-9]*/mountinfo") if str(Path(data_dir).parent) in p.read_text()]


def test_the_demo(server):
    output = subprocess.check_output([sys.executable, REPO / "examples/demo.py"], text=True)
    assert re.findall(r"count 4 -> (\d+)", output) == ["104", "204", "304"]


def layer(*members):
    """A tar of (name, content or None, attributes)."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, content, attributes in members:
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(content or b""), 0o755
            for key, value in attributes.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content or b""))
    return data.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Image:
    """A small image with this host's shell and a few of its programs."""

    def __init__(self, **config):
        programs = ["/bin/bash", "/bin/cat", "/bin/ls", "/usr/bin/stat", "/usr/bin/id"]
        libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True)))
        link = {"type": tarfile.LNKTYPE, "linkname": "data/original"}
        self.layers = [
            layer(
                *((path, Path(path).read_bytes(), {}) for path in [*programs, *libraries]),
                ("data/original", b"first", {"uid": 1234, "mode": 0o4750}),
                ("data/twin", None, link),
                ("data/replaced", None, link),
                ("data/deleted", b"x", {}),
            ),
            layer(("data/.wh.deleted", None, {}), ("data/replaced", b"second", {})),
        ]
        self.config = json.dumps(
            {
                "os": "linux",
                "architecture": "amd64",
                "config": {"Env": ["PATH=/opt/bin:/bin:/usr/bin", "FLAVOUR=small"], "WorkingDir": "/app"},
                "rootfs": {"type": "layers", "diff_ids": [digest(data) for data in self.layers]},
                **config,
            }
        ).encode()
        self.blobs = [self.config, *(gzip.compress(data, 1) for data in self.layers)]
        kinds = ["config.v1+json", "layer.v1.tar+gzip", "layer.v1.tar+gzip"]
        config, *layers = (self.describe(kind, blob) for kind, blob in zip(kinds, self.blobs, strict=True))
        self.manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()

    @staticmethod
    def describe(kind, blob):
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(blob), "size": len(blob)}

    def as_layout(self, folder):
        (folder / "blobs/sha256").mkdir(parents=True)
        for blob in (*self.blobs, self.manifest):
            (folder / "blobs/sha256" / digest(blob)[7:]).write_bytes(blob)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        index = {"schemaVersion": 2, "manifests": [self.describe("manifest.v1+json", self.manifest)]}
        (folder / "index.json").write_text(json.dumps(index))
        return f"oci:{folder}"

    def as_archive(self, folder):
        manifest = [{"Config": "config.json", "RepoTags": ["small:1"], "Layers": ["0.tar", "1.tar"]}]
        members = {"manifest.json": json.dumps(manifest).encode(), "config.json": self.config}
        members |= {f"{n}.tar": data for n, data in enumerate(self.layers)}
        (folder / "image: saved.tar").write_bytes(layer(*((name, data, {}) for name, data in members.items())))
        return f"docker-archive:{folder}/image: saved.tar"

    def push(self, registry):
        def send(method, url, data, kind="application/octet-stream"):
            with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": kind}, method=method)) as r:
                return r.headers["Location"]

        base = f"http://{registry}/v2/tests/small"
        for blob in self.blobs:
            send("PUT", f"{send('POST', f'{base}/blobs/uploads/', b'')}&digest={digest(blob)}", blob)
        send("PUT", f"{base}/manifests/1", self.manifest, "application/vnd.oci.image.manifest.v1+json")
        return f"{registry}/tests/small:1"


@pytest.fixture
def registry(tmp_path):
    address = "127.0.0.1:5000"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    (tmp_path / "registry.yml").write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": address}}))
    command = ["docker-registry", "serve", tmp_path / "registry.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        probe = ["curl", "-sfo", "/dev/null", f"http://{address}/v2/"]
        eventually(lambda: subprocess.run(probe, check=False).returncode == 0, "the registry answers")
        yield address
        process.kill()


@pytest.mark.parametrize("form", ["layout", "archive", "registry"])
def test_pull(server, form, tmp_path, request):
    def stored():
        server.cli("gc")
        return sorted(path.name for path in (server.data_dir / "images").glob("*/*"))

    before, image = stored(), Image()
    if form == "registry":
        reference = image.push(request.getfixturevalue("registry"))
    else:
        reference = image.as_layout(tmp_path) if form == "layout" else image.as_archive(tmp_path)
    server.cli("pull", reference, "--name", "Small:v1", "--disk", "512")

    sandbox = server.create("small:v1")
    assert sh(sandbox, "echo $FLAVOUR $PATH $PWD; id -un").split() == [
        "small",
        "/opt/bin:/bin:/usr/bin",
        "/app",
        "user",
    ]
    facts = sh(sandbox, "cd /data; stat -c '%n %h %u %a' *; cat twin replaced", user="root")
    assert facts.split("\n") == ["original 2 1234 4750", "replaced 1 0 755", "twin 2 1234 4750", "firstsecond"]
    assert sh(sandbox, "echo more >>/data/twin; cat /data/original", user="root") == "firstmore"
    assert 400 << 20 < int(sh(sandbox, "echo $(($(stat -fc '%b * %S' /)))")) <= 512 << 20

    sandbox.kill()
    assert server.request("DELETE", "/templates/default/small").status == 204
    eventually(lambda: stored() == before, "the image has been collected")


def test_pull_another_size_boots_its_own_blank(server, tmp_path):
    server.cli("pull", Image().as_layout(tmp_path), "--name", "tiny", "--cpus", "1", "--memory", "256")
    sandbox = server.create("tiny")
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 256)
    assert sandbox.files.read("/sys/devices/system/cpu/online") == "0\n"
    sandbox.kill()
    assert server.request("DELETE", "/templates/tiny").status == 204


def test_a_failed_pull_says_why_and_keeps_the_old_template(server, tmp_path, registry):
    def refusal(reference, *flags):
        done = server.run("pull", reference, "--name", "base", *flags)
        assert done.returncode == 1
        return done.stderr

    good = Image().as_layout(tmp_path / "good")
    assert "no such file" in refusal("oci:/nowhere")
    assert "not an image reference" in refusal("not a reference")
    assert "does not have it" in refusal(f"{registry}/tests/absent:1")
    assert "memory size 100" in refusal(good, "--memory", "100")
    assert "linux/arm64" in refusal(Image(architecture="arm64").as_layout(tmp_path / "arm"))
    forged = Image(rootfs={"type": "layers", "diff_ids": [digest(b"a"), digest(b"b")]})
    assert "but the image says" in refusal(forged.as_layout(tmp_path / "forged"))
    assert "'ghost'" in refusal(Image(config={"User": "ghost"}).as_layout(tmp_path / "ghost"))
    assert server.cli("run", "--", "git", "--version").startswith("git version")

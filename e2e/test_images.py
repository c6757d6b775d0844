"""The templates that agentenv pull makes."""

import gzip
import hashlib
import io
import json
import re
import subprocess
import tarfile
import urllib.request
from pathlib import Path

import pytest
from harness import eventually, sh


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


@pytest.mark.slow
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

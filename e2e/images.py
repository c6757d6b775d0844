"""Makes the OCI images that tests use."""

import functools
import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Member = tuple[str, bytes | None, dict[str, Any]]

DIRECTORY = {"type": tarfile.DIRTYPE}
OCI = "application/vnd.oci.image."


def symlink(target: str) -> dict[str, Any]:
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hard_link(target: str) -> dict[str, Any]:
    return {"type": tarfile.LNKTYPE, "linkname": target}


def archive(*members: Member) -> bytes:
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


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass
class Layer:
    blob: bytes
    diff_id: str
    annotations: dict[str, str] = field(default_factory=dict)


def packed(tar: bytes, level: int = 1) -> Layer:
    return Layer(gzip.compress(tar, level, mtime=0), digest(tar))


def layer(*members: Member) -> Layer:
    return packed(archive(*members))


def as_estargz(tar: bytes, work: Path) -> Layer:
    (work / "tar").write_bytes(tar)
    diff_id, toc = subprocess.check_output(["estargz", work / "tar", work / "blob"], text=True).split()
    return Layer((work / "blob").read_bytes(), diff_id, {"containerd.io/snapshot/stargz/toc.digest": toc})


def guest_file(name: str) -> Path:
    return Path(os.environ["AGENTENV_FILES"]) / name


@functools.cache
def busybox() -> bytes:
    files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", guest_file("busybox.deb")])
    return subprocess.check_output(["tar", "-xO", "./bin/busybox"], input=files)


@functools.cache
def bash_layer() -> Layer:
    """This host's shell and a few of its programs, with a profile that resets PATH as Debian's does."""
    programs = ["/bin/bash", "/bin/cat", "/bin/cp", "/bin/ls", "/usr/bin/stat", "/usr/bin/id"]
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True)))
    profile = b'PATH=/usr/bin:/bin; for i in /etc/profile.d/*.sh; do . "$i"; done'
    files: list[Member] = [(path, Path(path).read_bytes(), {}) for path in sorted([*programs, *libraries])]
    return layer(*files, ("etc/profile", profile, {}))


def tools_layer(*names: str) -> Layer:
    """BusyBox, under the names of some of its programs."""
    return layer(("bin/busybox", busybox(), {}), *((f"bin/{name}", None, symlink("busybox")) for name in names))


def large_system(size: int) -> bytes:
    """A tar of at least this size: Debian with Python, and below /opt as many copies of that as it takes."""
    data, prefix = io.BytesIO(), ""
    with tarfile.open(fileobj=data, mode="w", format=tarfile.PAX_FORMAT) as out:
        while data.tell() < size:
            with tarfile.open(guest_file("base.tar")) as base:
                for info in base:
                    content = base.extractfile(info) if info.isreg() else None
                    info.name, info.pax_headers = os.path.normpath(prefix + info.name), {}
                    info.linkname = os.path.normpath(prefix + info.linkname) if info.islnk() else info.linkname
                    out.addfile(info, content)
            prefix = f"opt/{data.tell()}/"
    return data.getvalue()


class Image:
    def __init__(self, *layers: Layer, **config: Any) -> None:
        self.layers = layers
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
        self.config = json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs, **config}).encode()
        self.blobs = [self.config, *(layer.blob for layer in layers)]
        described = [self.describe("layer.v1.tar+gzip", it.blob) | {"annotations": it.annotations} for it in layers]
        manifest = {"schemaVersion": 2, "config": self.describe("config.v1+json", self.config), "layers": described}
        self.manifest = json.dumps(manifest).encode()

    @staticmethod
    def describe(kind: str, blob: bytes) -> dict[str, Any]:
        return {"mediaType": OCI + kind, "digest": digest(blob), "size": len(blob)}

    def as_layout(self, folder: Path) -> str:
        (folder / "blobs/sha256").mkdir(parents=True)
        for blob in (*self.blobs, self.manifest):
            (folder / "blobs/sha256" / digest(blob)[7:]).write_bytes(blob)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        tag = {"annotations": {"org.opencontainers.image.ref.name": "latest"}}
        index = {"schemaVersion": 2, "manifests": [self.describe("manifest.v1+json", self.manifest) | tag]}
        (folder / "index.json").write_text(json.dumps(index))
        return f"oci:{folder}"

    def as_archive(self, folder: Path) -> str:
        tars = {f"{n}.tar": gzip.decompress(layer.blob) for n, layer in enumerate(self.layers)}
        manifest = [{"Config": "config.json", "RepoTags": ["small:1"], "Layers": list(tars)}]
        members = {"manifest.json": json.dumps(manifest).encode(), "config.json": self.config} | tars
        (folder / "image: saved.tar").write_bytes(archive(*((name, data, {}) for name, data in members.items())))
        return f"docker-archive:{folder}/image: saved.tar"

    def push(self, registry: str, repository: str, tag: str = "V1") -> str:
        """Store it under a multi-platform index, and return the reference."""

        def send(method: str, url: str, data: bytes, kind: str = "application/octet-stream") -> str:
            with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": kind}, method=method)) as r:
                return str(r.headers["Location"])

        base = f"http://{registry}/v2/{repository}"
        for blob in self.blobs:
            send("PUT", f"{send('POST', f'{base}/blobs/uploads/', b'')}&digest={digest(blob)}", blob)
        send("PUT", f"{base}/manifests/{digest(self.manifest)}", self.manifest, OCI + "manifest.v1+json")
        ours = self.describe("manifest.v1+json", self.manifest) | {"platform": {"os": "linux", "architecture": "amd64"}}
        index = {"schemaVersion": 2, "mediaType": OCI + "index.v1+json", "manifests": [ours]}
        send("PUT", f"{base}/manifests/{tag}", json.dumps(index).encode(), OCI + "index.v1+json")
        return f"{registry}/{repository}:{tag}"

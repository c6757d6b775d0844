"""Makes the files of package indexes, for the stand-in internet to serve."""

import hashlib
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterable
from email.utils import formatdate
from pathlib import Path


def wheel(folder: Path, module: str, source: str) -> Path:
    """Write a package of one module."""
    path, info = folder / f"{module}-1-py3-none-any.whl", f"{module}-1.dist-info"
    with zipfile.ZipFile(path, "w") as files:
        files.writestr(f"{module}.py", source)
        files.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr(f"{info}/RECORD", "")
    return path


def python_index(root: Path, wheels: Iterable[Path]) -> None:
    """wheels has one for each package."""
    for file in wheels:
        page = root / re.sub(r"[_.]+", "-", file.name.split("-")[0]).lower()
        page.mkdir(parents=True)
        (page / file.name).symlink_to(file)
        (page / "index.html").write_text(f'<!DOCTYPE html><a href="{file.name}">{file.name}</a>')


def empty_package(pool: Path, name: str, version: str) -> str:
    """Write a Debian package without files, and return its entry in an index."""
    control = f"Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: Test\nDescription: Empty\n"
    (pool / name / "DEBIAN").mkdir(parents=True)
    (pool / name / "DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "--build", pool / name], check=True, capture_output=True)
    data = (pool / f"{name}.deb").read_bytes()
    return f"{control}Filename: pool/{name}.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"


def apt_archive(root: Path, suite: str, versions: dict[str, str]) -> None:
    """Write a signed archive of empty packages, with the component stable. Its key is the file gpg."""
    index = "\n".join(empty_package(root / "pool", name, version) for name, version in versions.items()).encode()
    dist, listed = root / "dists" / suite, "stable/binary-amd64/Packages"
    (dist / listed).parent.mkdir(parents=True)
    (dist / listed).write_bytes(index)
    release = f"Suite: {suite}\nDate: {formatdate(usegmt=True)}\nArchitectures: amd64\nComponents: stable\n"
    release += f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {listed}\n"
    with tempfile.TemporaryDirectory() as home:

        def gpg(*args: str, text: str = "") -> bytes:
            command = ["gpg", "--homedir", home, "--batch", "--quiet", "--passphrase", "", *args]
            return subprocess.check_output(command, input=text.encode())

        gpg("--quick-generate-key", "Test", "ed25519")
        (root / "gpg").write_bytes(gpg("--armor", "--export"))
        (dist / "InRelease").write_bytes(gpg("--clearsign", text=release))

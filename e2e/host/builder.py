"""The first Dockerfile on an installed package, whose API service may not run setup itself."""

from appliance import PAYLOAD, installed
from harness import sh


def test_the_first_build_has_systemd_make_the_builder(tmp_path):
    server, system = installed(), PAYLOAD / "cache/files/docker.tar"
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /copied\n")
    aside = system.rename(system.with_suffix(".aside"))
    assert "docker.tar" in server.run("build", "-t", "first", str(tmp_path)).stderr
    aside.rename(system)
    server.cli("build", "-t", "first", str(tmp_path))
    assert sh(server.create("first"), "head -1 /copied") == "FROM scratch"

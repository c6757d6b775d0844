"""Teams, keys, quotas and the audit record. httpapi/access_test.go tries every route."""

import json
import os
import random
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from building import build, delete_templates
from e2b import AuthenticationException, BuildException, Sandbox, SandboxException, Template
from harness import MIB, Server, eventually, sh
from images import Image, digest, layer


@pytest.fixture
def team(server):
    """Makes a team, and gives the server as one of its members sees it."""
    made = []

    def make(*quota):
        name = "t" + secrets.token_hex(4)
        assert server.cli("team", "create", name, *quota) == ""
        key = server.cli("key", "create", "--team", name, "--role", "member")
        made.append(Server(server.env | {"E2B_API_KEY": key, "TEAM": name}))
        return made[-1]

    yield make
    for member in made:
        server.cli("team", "quota", member.env["TEAM"], "--requests-per-second", "0")
        delete_templates(member)
        for snapshot in member.cli("snapshot", "ls", "--quiet").split():
            member.cli("snapshot", "rm", snapshot)


def as_root(server):
    return Server({name: value for name, value in server.env.items() if not name.startswith("E2B_")})


def test_teams_share_only_what_setup_has_made(server, team):
    ours, theirs = team(), team()
    sandbox = ours.create()
    sh(sandbox, "echo ours >note")
    name = sandbox.create_snapshot(name="work").snapshot_id
    assert name == f"{ours.env['TEAM']}/work:default"
    assert (theirs.listed(), server.listed()) == ({}, {})
    assert [s["team"] for s in as_root(server).listed().values()] == [ours.env["TEAM"]]
    assert Sandbox.kill(sandbox.sandbox_id, **theirs.options) is False
    own = theirs.create()
    for reference in ("work", name):
        with pytest.raises(SandboxException, match="does not exist"):
            theirs.create(reference)
        assert theirs.request("POST", f"/sandboxes/{own.sandbox_id}/rollback", {"snapshotID": reference}).status == 404
    with pytest.raises(BuildException, match="does not exist"):
        build(Template().from_template(name), "copy", api_key=theirs.env["E2B_API_KEY"])

    assert theirs.request("DELETE", "/templates/base").status == 403
    sandbox.create_snapshot(name="base")
    assert [sh(each.create(), "cat note || true") for each in (ours, theirs)] == ["ours", ""]

    def create_once(member):
        headers = {"X-API-Key": member.env["E2B_API_KEY"], "Idempotency-Key": "same"}
        return member.request("POST", "/v2/sandboxes", {"templateID": "base"}, headers).body["sandboxID"]

    assert create_once(ours) == create_once(ours) != create_once(theirs)
    ours.kill_all()
    ours.cli("template", "rm", "base")


@pytest.mark.slow
def test_build_caches_and_private_images_stay_with_their_team(server, team, registry, gateway):
    ours, theirs = team(), team()
    gateway.password = "hunter2"
    private = layer(("secret", random.Random(1).randbytes(MIB), {}))
    reference = gateway.reference(Image(private).push(registry.address, "private"))

    def built(member, **login):
        recipe = Template().from_image(reference, **login).run_cmd("md5sum /secret")
        return build(recipe, "app", api_key=member.env["E2B_API_KEY"])[1]

    assert "[1/1] RUN md5sum /secret" in built(ours, username="tester", password="hunter2")
    # Nor do the host's own logins serve them.
    docker = Path(os.environ["DOCKER_CONFIG"])
    docker.mkdir(exist_ok=True)
    (docker / "config.json").write_text(
        json.dumps({"auths": {gateway.address: {"username": "tester", "password": "hunter2"}}})
    )
    try:
        assert sh(server.create(reference), "wc -c </secret") == str(MIB)
        with pytest.raises(BuildException, match="refused access"):
            built(theirs)
    finally:
        (docker / "config.json").unlink()
    assert "[1/1] RUN md5sum /secret" in built(theirs, username="tester", password="hunter2")
    assert "hunter2" not in Path(os.environ["AGENTENV_LOG"]).read_text()

    # What one team has cached stands in for nothing that another has to fetch, whatever digest that names.
    direct = Image(private).push(registry.address, "private")
    for member in (ours, theirs):
        before = registry.sent()
        member.create(direct)
        eventually(lambda before=before: registry.sent() - before >= MIB, "it has fetched the layer itself", 5)
    claimed = Image(private).push(registry.address, "claim")
    (link,) = (registry.folder / "registry").rglob(f"claim/_layers/sha256/{digest(private.blob)[7:]}/link")
    link.unlink()
    with pytest.raises(SandboxException, match="does not have it"):
        team().create(claimed)
    for member in (ours, theirs):
        delete_templates(member)


def test_keys_are_managed_revoked_and_audited(server, team):
    name = team().env["TEAM"]
    log = Path(os.environ["AGENTENV_LOG"])
    seen = log.stat().st_size
    admin = {"X-API-Key": server.cli("key", "create", "--team", name, "--role", "admin", "--expires-in", "1h")}
    made = server.request("POST", "/api-keys", {"name": "ci"}, admin).body
    assert (made["team"], made["role"]) == (name, "member")
    assert server.request("POST", "/api-keys", {"expires": "soon"}, admin).status == 400
    assert server.request("POST", "/teams", {"name": "more"}, admin).status == 403
    assert server.request("PUT", f"/teams/{name}/quota", {}, admin).status == 403
    server.crash()
    sandbox = server.create(api_key=made["key"])
    assert made["id"] in server.cli("key", "ls", "--team", name)
    assert server.request("DELETE", f"/api-keys/{made['key']}", headers=admin).status == 404
    server.cli("key", "revoke", made["id"])
    with pytest.raises(AuthenticationException):
        sandbox.pause()
    token = server.request("GET", f"/sandboxes/{sandbox.sandbox_id}", headers=admin).body["envdAccessToken"]

    text = log.read_bytes()[seen:].decode()
    assert re.search(
        f"audit=change team={name} key_id={made['id']} .*path=/v2/sandboxes made={sandbox.sandbox_id}", text
    )
    assert re.search(f"audit=change .*remote=local method=DELETE path=/api-keys/{made['id']}", text)
    assert re.search(f"audit=refusal .*path=/sandboxes/{sandbox.sandbox_id}/pause status=401", text)
    assert not any(secret[4:] in text for secret in (made["key"], admin["X-API-Key"], token))


@pytest.mark.slow
def test_quotas(server, team):
    member = team("--sandboxes", "1", "--memory-mib", "1000", "--lifetime-seconds", "3600", "--stored-mib", "24")
    name = member.env["TEAM"]

    def create(**more):
        return member.request("POST", "/v2/sandboxes", {"templateID": "base", **more})

    assert create(timeout=3601).status == 400
    blanks = server.status()["store"]["snapshots"]
    assert create(memoryMB=1002).status == 403
    assert server.status()["store"]["snapshots"] <= blanks
    first = member.create()
    first.set_timeout(9000)
    info = first.get_info()
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(3600, abs=0.01)
    full = create()
    assert (full.status, full.headers["Retry-After"]) == (429, "1")
    assert "maximum number of concurrent sandboxes for the team's quota" in full.body["message"]
    assert sh(server.create(), "echo others have room") == "others have room"
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(member.create)
        first.kill()
        second = queued.result()

    sh(second, "head -c 30M /dev/urandom >large; sync")
    assert re.search(f"{name} +1/1 +2 +512/1000 ", server.cli("team", "ls"))
    eventually(lambda: member.request("GET", "/teams").body[0]["storedMiB"] >= 30, "the disk is counted")
    assert "24 MiB stored" in member.request("POST", f"/sandboxes/{second.sandbox_id}/snapshots").body["message"]
    assert create().status == 403
    refusal = member.request("POST", f"/sandboxes/{second.sandbox_id}/pause")
    assert (refusal.status, "the sandbox is still running" in refusal.body["message"]) == (403, True)
    sh(second, "rm large")
    second.pause()
    second.connect().kill()
    eventually(lambda: create().status == 201, "there is room again")

    server.cli("team", "quota", name, "--requests-per-second", "2")
    with ThreadPoolExecutor(30) as pool:
        assert set(pool.map(lambda _: member.request("GET", "/v2/sandboxes").status, range(30))) == {200, 429}
    assert member.request("GET", "/health").status == 204


@pytest.mark.slow
def test_the_quota_of_builds(team):
    member = team("--builds", "1", "--cpus", "2")

    def start(name, **size):
        job = member.request("POST", "/v3/templates", {"name": name, **size}).body
        path = f"/templates/{job['templateID']}/builds/{job['buildID']}"
        recipe = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["sleep 1000"]}]}
        return member.request("POST", f"/v2{path}", recipe), f"{path}/status"

    _, status = start("large", cpuCount=4)
    reason = eventually(lambda: member.request("GET", status).body.get("reason"), "it fails")
    assert "over the team's quota of 2 CPUs" in reason["message"]
    assert [start("one")[0].status, start("one")[0].status] == [202, 202]
    assert "maximum number of concurrent builds" in start("two")[0].body["message"]
    member.cli("template", "rm", "large", "one", "two")

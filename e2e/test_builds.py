"""Template builds, through the SDK."""

import os
import random
import re
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from building import build, delete_templates, outcome
from e2b import BuildException, Template, wait_for_file, wait_for_port, wait_for_process, wait_for_url
from harness import MIB, count, eventually, sh
from images import Image, bash_layer, layer
from leaks import expect_no_leak, settled_census

STAMP = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def server(server):
    yield server
    delete_templates(server, "app")


@pytest.fixture
def small(bare_registry):
    """An image with only the shell that every sandbox gets."""
    return Image(layer(("note", b"small", {})), config={"Env": ["FROM_IMAGE=yes"]}).push(bare_registry.address, "small")


def ran(log):
    return [line for line in log if line.startswith("[")]


def test_a_dockerfile_with_its_context(server, small, tmp_path):
    context = tmp_path / "context"
    (context / "src/deep").mkdir(parents=True)
    (context / "src/deep/a b.txt").write_text("deep")
    (context / "src/link").symlink_to("deep/a b.txt")
    (context / "tool").write_text("#!/bin/sh\necho $GREETING $FROM_IMAGE")
    dockerfile = f"""FROM {small}
        ENV APP=/srv/app GREETING='hello `id`; "you"'
        ENV PATH=$APP/bin:$PATH
        WORKDIR $APP
        COPY src/ .
        COPY --chmod=750 --chown=1234:56 tool bin/
        RUN tool >said; sleep 1000 &
        USER worker
        WORKDIR jobs
        RUN id -un >who
    """
    info, log = build(Template(file_context_path=context).from_dockerfile(dockerfile), "app:v1", memory_mb=384)
    assert not any("hello" in line for line in log)
    sandbox = server.create(f"app:{info.build_id}")
    assert sh(sandbox, "id -un; pwd; cat who ../link; echo; cat ../said; stat -c %u:%g:%a ../bin/tool").split("\n") == [
        *("worker", "/srv/app/jobs", "worker", "deep"),
        'hello `id`; "you" yes',
        "1234:56:750",
    ]
    assert sh(sandbox, "echo $FROM_IMAGE $GREETING; ps | grep -c 'slee[p]' || true") == ('yes hello `id`; "you"\n0')
    assert sandbox.get_info().memory_mb == 384


def test_a_recipe_keeps_what_its_base_has_and_what_it_sets(server, bare_registry, tmp_path):
    defaults = {"User": "worker", "WorkingDir": "/tmp/work", "Env": ["V=3.13.1", "PATH=/usr/bin:/bin"]}
    accounts = layer(("etc/passwd", b"root:x:0:0::/root:/bin/sh\nworker:x:77:77::/tmp:/bin/sh\n", {}))
    image = Image(bash_layer(), accounts, config=defaults).push(bare_registry.address, "defaults")
    record = "echo $(id -un) $PWD $V >>seen"
    variables = {"PATH": "/opt/bin:$PATH", "SHORT": "${V%.*}", "ODD": "a\\b 'c' \"d\" $ $1", "GAP": "pa$sword"}
    _, log = build(Template().from_image(image).run_cmd(record).set_envs(variables), "app")
    assert any("$sword, which is not set" in line for line in log)
    build(Template().from_template("app").run_cmd(record), "more")
    sandbox = server.create("more")
    assert sh(sandbox, f"{record}; cat seen").split("\n") == ["worker /tmp/work 3.13.1"] * 3
    show = """'echo "$PATH|$SHORT|$ODD"'"""
    for shell in ("eval", "sh -c", "bash -lc"):
        assert sh(sandbox, f"{shell} {show}") == f"/opt/bin:/usr/bin:/bin|3.13|{variables['ODD']}"
    with pytest.raises(BuildException, match="agentenv build"):
        build(Template(file_context_path=tmp_path).from_dockerfile("ARG BASE\nFROM ${BASE}\n"), "app")


@pytest.mark.firecracker
def test_a_guest_reads_an_image_through_its_mirror(server, bare_registry):
    only = layer(("data", random.randbytes(3 * MIB), {}))
    image = Image(only).push(bare_registry.address, "mirrored")
    sandbox = server.create(image, metadata={"agentenv.defaults": "docker"}, allow_internet_access=False)
    assert sh(sandbox, "id -u; pwd; grep -c ^user: /etc/passwd || true") == "0\n/\n0"
    reply = server.request("PUT", f"/sandboxes/{sandbox.sandbox_id}/mirror", {"images": [image]})
    host, repository, tag = re.fullmatch(r"([^/]+)/(.+):(.+)", reply.body["images"][image]).groups()
    fetch = f"wget -qO- http://{host}/v2/{repository}"
    assert "amd64" in sh(sandbox, f"{fetch}/manifests/{tag}")
    assert sh(sandbox, f"{fetch}/blobs/{only.diff_id} | sha256sum") == only.diff_id.removeprefix("sha256:") + "  -"


@pytest.mark.slow
def test_start_and_ready_commands_pass_to_a_derived_template(server, small):
    # The image has none of the programs that the helpers call.
    serve = "sleep 1; echo $WORD >index.html; touch up; exec httpd -f -p 8080"
    recipe = Template().from_image(small).set_envs({"WORD": "first"})
    for ready in (wait_for_port(8080), wait_for_url("http://127.0.0.1:8080/"), wait_for_process("httpd|busybox|exe")):
        build(recipe.set_start_cmd(serve, ready), "app")
    build(
        Template().from_template("app").run_cmd("rm -f up; echo $WORD >kept").set_ready_cmd(wait_for_file("up")), "more"
    )
    sandbox = server.create("more")
    eventually(lambda: sh(sandbox, "cat kept; wget -qO- 127.0.0.1:8080 || true") == "first\nfirst", "it serves")
    with pytest.raises(BuildException, match=r"(?s)start command has failed.*exit status 3.*no good"):
        build(Template().from_image(small).set_start_cmd("echo no good >&2; exit 3", "false"), "app")


@pytest.mark.slow
def test_only_what_has_changed_runs_again(server, small):
    def recipe(last):
        steps = Template().from_image(small)
        for n in range(4):
            steps = steps.run_cmd(f"{STAMP} >{n}")
        return steps.run_cmd(f"echo {last} >last")

    first, log = build(recipe("a"), "app")
    assert len(ran(log)) == 5
    stamps = sh(server.create("app"), "cat 0 1 2 3")
    server.crash()
    assert ran(build(recipe("b"), "app")[1]) == ["[5/5] RUN echo b >last"]
    assert sh(server.create("app"), "cat 0 1 2 3 last") == f"{stamps}\nb"
    assert sh(server.create(f"app:{first.build_id}"), "cat last") == "a"
    assert len(ran(build(recipe("b"), "app", skip_cache=True)[1])) == 5
    assert not set(sh(server.create("app"), "cat 0 1 2 3").split()) & set(stamps.split())


def test_eight_clients_cause_one_build(server, small, tmp_path):
    (tmp_path / "file").write_text("copied")
    dockerfile = f"FROM {small}\nCOPY file /\nRUN {STAMP} | tee /stamp"

    def one(n):
        return build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), f"app:t{n}")[0]

    with ThreadPoolExecutor(8) as pool:
        builds = list(pool.map(one, range(8)))
    (only,) = server.request("GET", "/templates/app/builds").body
    assert only["tags"] == [f"t{n}" for n in range(8)]
    assert len({sh(server.create(f"app:{info.build_id}"), "cat /file /stamp") for info in builds[::3]}) == 1
    assert all(Template.get_build_status(info).status.value == "ready" for info in builds)


def test_a_failed_or_interrupted_rebuild_leaves_the_old_build(server, small):
    def recipe(*commands):
        steps = Template().from_image(small)
        for command in commands:
            steps = steps.run_cmd(command)
        return steps

    build(recipe("echo old >age"), "app")
    failed = outcome(Template.build_in_background(recipe("true", "echo the cause >&2; exit 7"), "app"))
    assert (failed.status.value, failed.reason.step) == ("error", "2")
    assert failed.reason.message.endswith("exit status 7\nthe cause")
    with pytest.raises(BuildException, match="command failed: unauthenticated: invalid username: 'nobody1'"):
        build(Template().from_image(small).run_cmd("whoami", user="nobody1"), "app")

    def stuck():
        started = Template.build_in_background(recipe("echo live; sleep 1000"), "app")
        eventually(lambda: "live" in [e.message for e in Template.get_build_status(started).log_entries], "it prints")
        return started

    started = stuck()
    server.crash()
    assert "the server stopped during the build" in outcome(started).reason.message
    statuses = [b["status"] for b in server.request("GET", "/templates/app/builds").body]
    assert statuses == ["error", "error", "error", "ready"]
    with server.create("app") as sandbox:
        assert sh(sandbox, "cat age") == "old"
    stuck()
    server.cli("template", "rm", "app")
    eventually(lambda: server.status()["slots"]["busy"] == 0, "the deleted template's build has ended")
    assert not Template.exists("app")


@pytest.mark.slow
def test_an_image_with_broken_apt_sources_builds(server, bare_registry):
    broken = layer(("etc/apt/sources.list", b"deb nonsense", {}))
    build(Template().from_image(Image(bash_layer(), broken).push(bare_registry.address, "apt")).run_cmd("id"), "app")
    assert sh(server.create("app"), "cat /etc/apt/sources.list") == "deb nonsense"


def test_a_private_registry(server, registry, gateway, small):
    gateway.password = "secret"
    with pytest.raises(BuildException, match="refused access"):
        build(Template().from_image(gateway.reference(small), username="tester", password="wrong"), "app")
    build(Template().from_image(gateway.reference(small), username="tester", password="secret"), "app")
    assert sh(server.create("app"), "cat /note") == "small"
    with pytest.raises(BuildException, match="get-login-password"):
        build(Template().from_aws_registry(small, access_key_id="a", secret_access_key="b", region="c"), "app")
    delete_templates(server)


def test_tags(server):
    info, _ = build(Template().from_template("base"), "app", tags=["one", "default"])
    assert Template.assign_tags("app:one", ["two", "app:three"]).build_id == info.build_id
    Template.remove_tags("app", ["one"])
    assert sorted(tag.tag for tag in Template.get_tags("app")) == ["default", "three", "two"]
    for method, body, words in (
        ("DELETE", {"name": "app", "tags": ["default"]}, "cannot be removed"),
        ("POST", {"target": "app", "tags": ["other:tag"]}, "another template"),
        ("POST", {"target": "app:one", "tags": ["x"]}, "does not exist"),
    ):
        assert words in server.request(method, "/templates/tags", body).body["message"]


def test_uploads_and_recipes_are_checked(server):
    def put(url, data):
        try:
            return urllib.request.urlopen(urllib.request.Request(url, data, method="PUT")).status
        except urllib.error.HTTPError as refusal:
            return refusal.status

    def start(*steps, upload=None):
        job = server.request("POST", "/v3/templates", {"name": "app"}).body
        path = f"/templates/{job['templateID']}"
        if upload:
            url = server.request("GET", f"{path}/files/abc").body["url"]
            assert (put(url.replace("abc", "abd"), upload), put(url, bytes(2 * MIB)), put(url, upload)) == (
                401,
                413,
                200,
            )
        reply = server.request("POST", f"/v2{path}/builds/{job['buildID']}", {"fromTemplate": "base", "steps": steps})
        status = f"{path}/builds/{job['buildID']}/status"
        return reply.status, eventually(lambda: server.request("GET", status).body.get("reason"), "it fails")["message"]

    copy = {"type": "COPY", "args": [".", "/to"], "filesHash": "abc"}
    with server.settings('builds.max_uploads_size = "1MiB"'):
        assert start({"type": "ADD"}) == (
            400,
            'invalid step 1: there is no type "ADD"; use RUN, COPY, ENV, WORKDIR or USER; '
            "agentenv build takes any Dockerfile",
        )
        assert start(copy) == (400, "invalid step 1: its files have not been uploaded")
        assert "lies outside" in start(copy, upload=layer(("../../escape", b"x", {})).blob)[1]
        assert "read the archive" in start(copy, upload=b"no tar" * 100)[1]
    assert server.request("POST", "/v3/templates", {"name": "app", "maxCpuCount": 99}).status == 400


@pytest.mark.slow
def test_the_step_cache_is_bounded_and_goes_with_its_templates(server, small, tmp_path):
    def recipe(n):
        (tmp_path / "data").write_bytes(random.Random(n).randbytes(4 * MIB))
        return Template(file_context_path=tmp_path).from_image(small).copy("data", "data")

    with server.settings('builds.max_cache_size = "10MiB"'):
        baseline = settled_census(server)
        before = server.layers()
        for n in range(4):
            with pytest.raises(BuildException, match="exit status 1"):
                build(recipe(n).run_cmd("false"), "app")
        server.cli("gc")
        assert 4 * MIB < server.stored_since(before) <= 10 * MIB
        for n in range(count(2, 20)):
            build(recipe(n), f"app{n}")
        delete_templates(server, "app")
        server.cli("gc")
        assert server.stored_since(before) == 0
        assert os.listdir(server.data_dir / "uploads") == []
        expect_no_leak(server, baseline)

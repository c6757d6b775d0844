"""agentenv build, with real BuildKit. make test-builds runs these."""

import contextlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from building import build as build_with_sdk
from dockerfiles import CASES, Case, base_images
from e2b import Template
from harness import PATIENCE, Server, eventually, own_server, sh
from images import Image, digest, layer
from registries import Registry, gateway_to

pytestmark = [pytest.mark.builds, pytest.mark.timeout(20 * PATIENCE)]

WHO = "id; pwd; env | sort"
# Docker and the agent each provide these, and no layer has them.
PROVIDED = "/proc /sys /dev /run /.dockerenv /etc/hosts /etc/hostname /etc/resolv.conf /etc/mtab"
PROVIDED += " /lib/modules /etc/profile.d /var/lib /var/run"
FIND = f"find / \\( {' -o '.join(f'-path {path}' for path in PROVIDED.split())} \\) -prune -o"
FILES = f"""{FIND} -exec stat -c '%n %F %a %u:%g' {{}} + | sort
{FIND} ! -type d -exec stat -c '%N %s %h %t:%T' {{}} + | sort
{FIND} -type f -exec md5sum {{}} + | sort"""
OWN_VARIABLES = re.compile(r"(E2B_\w+|AGENTENV_PATH|HOSTNAME|USER|LOGNAME)=")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A registry that stands in for Docker Hub and ghcr.io."""
    with Registry(tmp_path_factory.mktemp("hub")) as registry:
        for reference, image in base_images().items():
            image.push(registry.address, *reference.partition("/")[2].split(":"))
        mirrors = ", ".join(f'"{host}" = ["{registry.address}"]' for host in ("docker.io", "ghcr.io"))
        # An emulated guest is quicker with one CPU.
        with Server(dict(os.environ)).settings(f"registries.mirrors = {{ {mirrors} }}\nbuilds.cpus = 1"):
            yield registry


@pytest.fixture
def server(hub):
    """Unlike the usual one, it leaves the sandbox with Docker alone."""
    return Server(dict(os.environ))


@pytest.fixture(scope="module")
def docker(hub, tmp_path_factory):
    sandbox = Server(dict(os.environ)).create("docker", timeout=86400, metadata={"agentenv.cpus": "1"})
    for reference, image in base_images().items():
        saved = image.as_archive(tmp_path_factory.mktemp("image")).removeprefix("docker-archive:")
        sandbox.files.write("/tmp/image.tar", Path(saved).read_bytes())
        sh(sandbox, f"docker load -i /tmp/image.tar && docker tag small:1 {reference}")
    yield sandbox
    sandbox.kill()


def attempt(server, name, folder, *options):
    command = ["agentenv", "build", "-t", name, *options, "."]
    return subprocess.run(command, cwd=folder, env=server.env, capture_output=True, text=True, check=False)


def build(server, name, folder, *options):
    done = attempt(server, name, folder, *options)
    assert done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def started(server, template):
    """Yields a function that runs a script with sh."""
    sandbox = server.create(template)
    yield lambda script, *options: server.cli("exec", *options, sandbox.sandbox_id, "--", "/bin/sh", "-c", script)
    sandbox.kill()


def with_docker(docker, name, folder, options):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        tar.add(folder, name)
    docker.files.write("/tmp/context.tar", data.getvalue())
    run = f"docker run --rm --network none --no-healthcheck --entrypoint /bin/sh %s {name} -c %s"
    script = [f"tar -xpf /tmp/context.tar && cd {name}", f"docker build -q -t {name} {shlex.join(options)} . >&2"]
    # A second container is slow to start, and is needed only if the first cannot read every file.
    script.append(run % ("", shlex.quote(f"{WHO}; test $(id -u) = 0 || exit 77; {FILES}")))
    script[-1] = f"{{ {script[-1]} || {run % ('--user 0', shlex.quote(FILES))}; }}"
    return docker.commands.run(" && ".join(script), timeout=10 * PATIENCE).stdout


@pytest.mark.parametrize("name", CASES)
def test_a_dockerfile_means_what_it_means_to_docker(server, docker, tmp_path, name):
    case = CASES[name]
    case.write(tmp_path)
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(with_docker, docker, name, tmp_path, case.options)
        build(server, name, tmp_path, *case.options)
        with started(server, name) as run:
            ours = run(WHO) + "\n" + run(FILES, "--user", "0")
    ours_lines, their_lines = (
        {line for line in text.splitlines() if not OWN_VARIABLES.match(line)} for text in (ours, theirs.result())
    )
    assert ours_lines == their_lines, f"only ours: {ours_lines - their_lines}\nonly theirs: {their_lines - ours_lines}"
    assert case.shows in ours
    assert "/bin/busybox regular file 755 0:0" in ours


def steps_run(done):
    """The steps of these tests print RAN and a word, which their own text does not have."""
    return re.findall(r"RAN:(\w+)", done.stderr)


def says(word):
    """The process's ID keeps it out of the cache that an earlier run on the same server has left."""
    return f"RUN echo RAN:$(echo {word}) {os.getpid()} && cat /proc/sys/kernel/random/uuid >/{word}\n"


def test_only_what_has_changed_runs_again(server, tmp_path):
    start = "FROM tiny\n" + says("one") + "COPY note /\n" + says("two")
    first = build(server, "again", Case(start + says("three"), {"note": "a"}).write(tmp_path / "first"))
    assert steps_run(first) == ["one", "two", "three"]
    server.crash()
    same = build(server, "again", Case(start + says("three"), {"note": "a"}).write(tmp_path / "other checkout"))
    assert steps_run(same) == []
    assert "has this build already" in same.stderr
    last = build(server, "again", Case(start + says("four"), {"note": "a"}).write(tmp_path / "first"))
    assert steps_run(last) == ["four"]
    # The file keeps its size and its time.
    before = (tmp_path / "first/note").stat()
    (tmp_path / "first/note").write_text("b")
    os.utime(tmp_path / "first/note", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert steps_run(build(server, "again", tmp_path / "first")) == ["two", "four"]
    with started(server, first.stdout.strip()) as old, started(server, "again") as new:
        assert old("cat /one /note") == new("cat /one") + "\na"
        assert new("cat /note") == "b"


def test_eight_clients_cause_one_build(server, tmp_path):
    Case("FROM tiny\n" + says("shared")).write(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        builds = list(pool.map(lambda n: build(server, "eight" if n < 6 else f"eight-{n}", tmp_path), range(8)))
    assert server.request("GET", "/v2/templates/eight").body["buildCount"] == 1
    marks = set()
    for done in builds:
        with started(server, done.stdout.strip()) as run:
            marks.add(run("cat /shared"))
    assert len(marks) == 1


def test_a_failure_names_the_step_and_its_log_outlives_the_server(server, tmp_path):
    start = "FROM tiny\n" + says("good")
    done = attempt(server, "failing", Case(start + r"RUN printf 'the \033[2Jcause\n' >&2; exit 7").write(tmp_path))
    assert done.returncode == 1
    assert re.search(r"agentenv: step \[3/3\] RUN printf .*exit code: 7\n.*the \[2Jcause\n$", done.stderr), done.stderr
    status = done.stderr.splitlines()[0].split()[-1] + "?limit=1000"
    before = server.request("GET", status).body
    assert "RAN:good" in json.dumps(before["logEntries"])
    server.crash()
    assert server.request("GET", status).body == before
    assert steps_run(build(server, "failing", Case(start + says("mended")).write(tmp_path))) == ["mended"]


@pytest.mark.parametrize(
    ("dockerfile", "words"),
    [
        ("FROM tiny\nRUM true", "line 2: unknown instruction: RUM"),
        ("FROM ghcr.io/acme/absent:1", "ghcr.io/acme/absent:1"),
        ("FROM tiny\nCOPY absent /", '"/absent": not found'),
        ("FROM --platform=linux/arm64 tiny", "no match for platform"),
        ("FROM tiny\nUSER nobody-here", "nobody-here"),
    ],
)
def test_a_mistake_is_named(server, tmp_path, dockerfile, words):
    done = attempt(server, "mistake", Case(dockerfile).write(tmp_path))
    assert done.returncode == 1
    assert words in done.stderr.rpartition("agentenv: ")[2]
    assert "127.0.0.1:1/" not in done.stderr


def test_templates_and_dockerfiles_build_on_each_other(server, tmp_path):
    build(server, "tools:v1", Case("FROM base\nRUN python3 -c 'print(6*7)' >/answer\nWORKDIR /tmp").write(tmp_path))
    done = build(server, "more", Case("FROM tools:v1\nRUN cp /answer copy\nCMD sleep 1d").write(tmp_path))
    assert "of which 0.0 MiB is new" in done.stderr
    build_with_sdk(Template().from_template("more").run_cmd("cp copy again"), "by-sdk")
    sandbox = server.create("by-sdk")
    assert sh(sandbox, "cat /tmp/again; whoami") == "42\nroot"
    sandbox.kill()
    assert "was built by an SDK" in attempt(server, "no", Case("FROM by-sdk").write(tmp_path)).stderr


def test_a_login_is_used_and_never_enters_the_builder(server, hub, tmp_path):
    image = Image(*base_images()["docker.io/library/tiny:latest"].layers, layer(("private", b"inside", {})))
    image.push(hub.address, "private")
    with gateway_to(hub) as gateway:
        gateway.password = os.urandom(12).hex()
        Case(f"FROM {gateway.address}/private@{digest(image.manifest)}\nRUN cp /private /seen").write(tmp_path)
        assert "private" in attempt(server, "private", tmp_path).stderr.rpartition("agentenv: ")[2]
        (tmp_path / ".docker").mkdir()
        (tmp_path / ".dockerignore").write_text(".docker")
        login = {gateway.address: {"username": "tester", "password": gateway.password}}
        (tmp_path / ".docker/config.json").write_text(json.dumps({"auths": login}))
        build(Server(server.env | {"DOCKER_CONFIG": str(tmp_path / ".docker")}), "private", tmp_path)
    with started(server, "private") as run:
        assert run("cat /seen") == "inside"
    # The builder's memory and disk are among these.
    found = subprocess.run(["grep", "-rlF", gateway.password, server.data_dir / "snapshots"], check=False)
    assert found.returncode == 1


def test_a_team_has_its_own_cache_and_templates(server, tmp_path):
    mount = "RUN --mount=type=cache,id=teams,target=/c"
    build(server, "ours", Case(f"FROM tiny\n{mount} touch /c/ours").write(tmp_path))
    server.run("team", "create", "strangers")
    key = server.cli("key", "create", "--team", "strangers", "--role", "member")
    strangers = Server(server.env | {"E2B_API_KEY": key})
    build(strangers, "theirs", Case(f"FROM tiny\n{mount} test ! -e /c/ours").write(tmp_path))
    assert "library/ours" in attempt(strangers, "theirs", Case("FROM ours").write(tmp_path)).stderr


def test_an_interrupt_ends_the_build_and_its_builder(server, tmp_path):
    Case("FROM tiny\nRUN echo RAN:$(echo long); sleep 86400").write(tmp_path)
    before, command = len(server.vmms()), ["env", "--default-signal=INT", "agentenv", "build", "-t", "long", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        status = client.stderr.readline().split()[-1]
        assert any("RAN:long" in line for line in client.stderr)
        client.send_signal(signal.SIGINT)
        assert client.wait() != 0
    assert server.request("GET", status).body["reason"]["message"] == "the build was canceled"
    eventually(lambda: len(server.vmms()) <= before, "the builder has ended")


def test_the_first_build_makes_the_builder(tmp_path):
    Case("FROM scratch\nCOPY note /", {"note": "first"}).write(tmp_path)
    with own_server(f'setup.files = "{os.environ["AGENTENV_FILES"]}"\nbuilds.max_uploads_size = "1MiB"') as fresh:
        Server(fresh.env | {"E2B_API_URL": "", "E2B_API_KEY": ""}).cli("template", "rm", "docker")
        assert "Making the template docker" in build(fresh, "first", tmp_path).stderr
        assert fresh.create("first").files.read("/note") == "first"
        (tmp_path / "large").write_bytes(bytes(2 << 20))
        assert "builds.max_uploads_size is 1.0 MiB" in attempt(fresh, "first", tmp_path).stderr

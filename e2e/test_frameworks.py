"""Five agent frameworks, unmodified, each with the E2B SDK that it asks for. make test-frameworks runs this."""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from building import delete_templates
from harness import PATIENCE, Server
from images import DIRECTORY, Image, bash_layer, guest_file, layer, packed, tools_layer
from indexes import apt_archive, python_index, wheel
from internet import HOST, PUBLIC, stand_in_internet
from registries import Registry

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(10 * PATIENCE)]

REPO = Path(__file__).parent.parent
INSTALLED = REPO / ".tools/frameworks"
EXAMPLES = REPO / "examples/frameworks"
DRIVERS = REPO / "e2e/frameworks"
GUESTS_HUB = f"{PUBLIC}:5000"
INDEX_HOST = "index.stand-in.test"
INDEX = f"http://{INDEX_HOST}/simple"


def docker_packages():
    """What Inspect installs from Docker's archive, with the version that it pins."""
    program = "from inspect_sandboxes.e2b._dind_project import DOCKER_CE_VERSION; print(DOCKER_CE_VERSION)"
    version = subprocess.check_output([INSTALLED / "inspect/bin/python", "-c", program], text=True).strip()
    names = ["docker-ce", "docker-ce-cli", "containerd.io", "docker-buildx-plugin", "docker-compose-plugin"]
    return dict.fromkeys(names, version)


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    """Stands in for PyPI and Docker's archive, and has a registry for guests. Yields the file with the certificate."""
    folder, sites = tmp_path_factory.mktemp("internet"), tmp_path_factory.mktemp("sites")
    wheels = [*INSTALLED.glob("wheels/*.whl"), wheel(folder, "parcel", "WEIGHT = 21")]
    python_index(sites / INDEX_HOST / "simple", wheels)
    apt_archive(sites / "download.docker.com/linux/ubuntu", "noble", docker_packages())
    with stand_in_internet(folder, sites) as there, Registry(folder, there, GUESTS_HUB):
        yield folder / "stand-in.pem"


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory, internet):
    """Stands in for Docker Hub, for the server."""
    with Registry(tmp_path_factory.mktemp("hub")) as registry:
        variables = [f"PIP_INDEX_URL={INDEX}", f"PIP_TRUSTED_HOST={INDEX_HOST}", f"UV_DEFAULT_INDEX={INDEX}"]
        python = Image(packed(guest_file("base.tar").read_bytes(), level=0), config={"Env": variables})
        python.push(registry.address, "library/python", "3.11-slim")
        server = Server(dict(os.environ))
        mirror = f'registries.mirrors = {{ "docker.io" = ["{registry.address}"] }}'
        # The harness of verifiers calls the model through a port of the host.
        with server.settings(f'{mirror}\nnetwork.open = ["{HOST}/32"]'):
            yield registry.address
            delete_templates(server)
            server.cli("cache", "clear", "--indexes")


@pytest.fixture
def run(server, tmp_path):
    """Runs a program in a framework's environment, and checks that it used a sandbox and left none."""

    def run(framework, program, *args, paused=0):
        log = Path(server.env["AGENTENV_LOG"])
        before = len(log.read_text())
        command = [INSTALLED / framework / "bin/python", program, *args]
        env = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(EXAMPLES / framework)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        assert "sandbox_id=" in log.read_text()[before:]
        assert [sandbox["state"] for sandbox in server.listed().values()] == ["paused"] * paused
        return done.stdout

    return run


@pytest.fixture
def example(run, tmp_path):
    """Runs an example on new amounts, and checks the total that it got from its sandbox."""

    def example(framework, *args, through=()):
        copy = Path(shutil.copytree(EXAMPLES, tmp_path / "examples", dirs_exist_ok=True))
        amounts = random.sample(range(10_000), 20)
        (copy / "amounts.txt").write_text("".join(f"{amount}\n" for amount in amounts))
        lines = run(framework, *through, copy / framework / "example.py", *args).splitlines()
        assert lines[-1] == f"total: {sum(amounts)}"
        assert not list(tmp_path.rglob("total.txt")), "the command ran on the host"
        return lines

    return example


@pytest.fixture
def drive(run):
    def drive(framework, *args, **more):
        program = DRIVERS / f"drive_{framework.replace('-', '_')}.py"
        return json.loads(run(framework, program, *args, **more))

    return drive


@pytest.mark.parametrize("framework", ["openai-agents", "smolagents", "langchain"])
def test_the_example(example, framework):
    example(framework)


@pytest.mark.parametrize(
    ("options", "keeps_all"),
    [
        pytest.param({"sandbox_type": "e2b"}, False, id="tar"),
        pytest.param({"sandbox_type": "e2b", "workspace_persistence": "snapshot"}, True, id="snapshot"),
        pytest.param({"sandbox_type": "e2b", "pause_on_exit": True}, True, id="pause"),
        pytest.param({"sandbox_type": "e2b_code_interpreter"}, False, id="interpreter"),
    ],
)
def test_openai_agents_resumes_a_session(drive, options, keeps_all):
    seen = drive("openai-agents", json.dumps(options), paused=int("pause_on_exit" in options))
    assert re.fullmatch(r"hello /dev/pts/\d+\n", seen["typed"])
    assert (seen["outside"], seen["process"]) == (keeps_all, keeps_all)


def test_smolagents_installs_a_package_calls_a_tool_and_sees_errors_and_pictures(drive):
    seen = drive("smolagents", INDEX)
    assert "42" in seen["printed"].split()
    assert "ZeroDivisionError" in seen["error"]
    assert seen["size"] == [21, 2]


def test_langchain_works_with_files_and_sees_failures(drive):
    assert drive("langchain") == {
        "content": "one\nthree\n",
        "ls": ["/home/user/my notes/ünï.txt"],
        "glob": ["ünï.txt"],
        "grep": [2],
        "downloads": [None, "is_directory", "file_not_found"],
        "failed": [3, ["out", "err"]],
        "late": 124,
    }


def test_inspect_without_a_file(example):
    assert "score: C" in example("inspect")


# Inspect's provider cannot pass these over E2B's protocol.
PROVIDERS_LIMITS = {
    # It reads and writes as root, and takes no other user.
    "read_file_not_allowed",
    "write_text_file_without_permissions",
    "write_binary_file_without_permissions",
    "read_file_as_user",
    "write_file_as_user",
    # It passes a command to bash as one argument.
    "exec_large_command",
    "exec_permission_error",
    # It passes on the SDK's exception, and the protocol's -1 for a signal.
    "exec_as_nonexistent_user",
    "exec_timeout_not_raised_on_fast_signal_death",
}


def test_inspect_passes_its_own_checks(drive):
    failures = drive("inspect")
    assert failures.keys() > PROVIDERS_LIMITS
    assert {name: why for name, why in failures.items() if why and name not in PROVIDERS_LIMITS} == {}


def motd_of_inspects_templates(server):
    names = [name for it in server.request("GET", "/templates").body for name in it["aliases"]]
    return [server.create(name).files.read("/etc/motd") for name in names if name.startswith("inspect-")]


def test_inspect_with_a_dockerfile(server, example):
    assert "score: C" in example("inspect", EXAMPLES / "inspect/Dockerfile")
    assert "Built for this task.\n" in motd_of_inspects_templates(server)


def test_inspect_with_one_service(example, tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {default: {image: 'python:3.11-slim', cpus: 1, mem_limit: 512m}}")
    assert "score: C" in example("inspect", tmp_path / "compose.yaml")


def test_inspect_with_two_services(server, internet, hub, example):
    tools = tools_layer("sh", "awk", "httpd", "mkdir", "pwd", "rm", "sleep", "test", "wget")
    rest = layer(("etc/passwd", b"root:x:0:0::/root:/bin/sh\n", {}), ("tmp", None, DIRECTORY | {"mode": 0o1777}))
    for name, tag in (("bash", "5"), ("busybox", "stable")):
        Image(bash_layer(), tools, rest).push(GUESTS_HUB, f"library/{name}", tag)
    certificate = subprocess.check_output(["openssl", "x509", "-in", internet])
    daemon = {"registry-mirrors": [f"http://{GUESTS_HUB}"], "insecure-registries": [GUESTS_HUB]}
    system = Path(os.environ["AGENTENV_CACHE"]) / "engine.tar"
    # apt would remove Debian's Docker to make way for the empty packages.
    installed = subprocess.check_output(["tar", "-xOf", system, "./var/lib/dpkg/status"])
    ubuntu = layer(
        ("var/lib/dpkg/status", re.sub(rb"(?m)^(Conflicts|Breaks):.*\n", b"", installed), {}),
        ("etc/apt/sources.list", b"", {}),
        ("etc/ssl/certs/ca-certificates.crt", certificate, {}),
        ("etc/docker/daemon.json", json.dumps(daemon).encode(), {}),
    )
    Image(packed(system.read_bytes(), level=0), ubuntu).push(hub, "library/ubuntu", "24.04")
    emulated = server.status()["vmm"]["vmm"] == "qemu"
    through = [DRIVERS / "patient_inspect.py"] if emulated else []
    assert "score: C" in example("inspect", EXAMPLES / "inspect/compose.yaml", through=through)


def test_verifiers_rewards_a_rollout(example):
    assert "reward: 1.0" in example("verifiers", HOST)

"""The option mcp of a create, through the MCP project's client. Run these with make test-mcp."""

import asyncio
import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
from building import build, delete_templates
from e2b import Sandbox, SandboxException, Template
from harness import PATIENCE, eventually, fork, sh
from images import Image, layer, tools_layer
from internet import PUBLIC, stand_in_internet
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from registries import Registry

pytestmark = pytest.mark.mcp

REGISTRY = f"{PUBLIC}:5000"
IMAGE = f"{REGISTRY}/count:V1"
SERVER = (Path(__file__).parent / "guest/mcp_server.sh").read_bytes()
TRUST_REGISTRY = f"echo '{json.dumps({'insecure-registries': [REGISTRY]})}' >/etc/docker/daemon.json"
# They lead the gateway and git to the stand-ins.
ENVS = {
    "MCP_CATALOG_URL": f"http://{PUBLIC}:8081/catalog.json",
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": f"url.git://{PUBLIC}/.insteadOf",
    "GIT_CONFIG_VALUE_0": "https://github.com/",
}
CATALOG_ENTRY = {
    "type": "server",
    "image": IMAGE,
    "secrets": [{"name": "word-count-mcp.api_key", "env": "API_KEY"}],
    "config": [{"name": "word-count-mcp", "properties": {"word_file": {"type": "string"}}}],
    "command": ["{{word-count-mcp.word_file}}"],
    "volumes": ["{{word-count-mcp.word_file|volume}}"],
    "disableNetwork": True,
}


@contextlib.contextmanager
def listening(port, *command):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex((PUBLIC, port)) == 0

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(answers, f"port {port} answers")
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    """A registry, a catalog and a git server."""
    folder = tmp_path_factory.mktemp("internet")
    (folder / "catalog.json").write_text(json.dumps({"registry": {"word-count-mcp": CATALOG_ENTRY}}))
    repository = folder / "acme/count"
    repository.mkdir(parents=True)
    (repository / "server.sh").write_bytes(SERVER)
    commit = "git init -q && git add . && git -c user.name=Test -c user.email=test@example.com commit -qm Start"
    subprocess.run(commit, shell=True, cwd=repository, check=True)
    with (
        stand_in_internet(folder) as there,
        Registry(folder, there, REGISTRY),
        listening(8081, *there, sys.executable, "-m", "http.server", "--directory", folder, "8081"),
        listening(9418, *there, "git", "daemon", "--export-all", f"--base-path={folder}"),
    ):
        layers = tools_layer("sh", "sed", "cat"), layer(("server.sh", SERVER, {}))
        Image(*layers, config={"Entrypoint": ["/server.sh"]}).push(REGISTRY, "count")
        yield


def talk(sandbox, action):
    """Run action with a client, at the server's own address since the sandbox's name has no DNS here."""
    url = urlsplit(sandbox.get_mcp_url())
    headers = {"Host": url.netloc, "Authorization": f"Bearer {sandbox.get_mcp_token()}"}

    async def run():
        async with (
            httpx2.AsyncClient(headers=headers, timeout=5 * PATIENCE) as http,
            Client(streamable_http_client(os.environ["E2B_API_URL"] + url.path, http_client=http)) as client,
        ):
            return await action(client)

    return asyncio.run(run())


def tools(sandbox):
    return sorted(tool.name for tool in talk(sandbox, lambda client: client.list_tools()).tools)


def call(sandbox, tool, **arguments):
    result = talk(sandbox, lambda client: client.call_tool(tool, arguments))
    assert not result.is_error, result.content
    return result.content[0].text


def snapshot_of(sandbox):
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    return snapshot


@pytest.mark.timeout(15 * PATIENCE)
def test_servers_from_npm_and_pypi_run_as_commands(server):
    packages = io.BytesIO()
    with tarfile.open(fileobj=packages, mode="w") as tar:
        tar.add(Path(__file__).parent.parent / ".tools/mcp", "servers")
    machine = server.create("mcp-gateway")
    machine.files.write("/tmp/servers.tar", packages.getvalue())
    sh(machine, "sudo tar -xf /tmp/servers.tar -C /opt && npm --version && pipx --version")
    files = ["--offline", "--prefix", "/opt/servers/node", "mcp-server-filesystem", "/home/user"]
    config = {
        "files": {"command": "npx", "args": files},
        "time": {"command": "python", "args": ["-m", "mcp_server_time"], "envs": {"PYTHONPATH": "/opt/servers/python"}},
    }
    sandbox = server.create(snapshot_of(machine), mcp=config)

    assert {"read_text_file", "write_file", "convert_time"} <= set(tools(sandbox))
    call(sandbox, "write_file", path="/home/user/note", content="through MCP")
    assert sandbox.files.read("note") == "through MCP"
    converted = call(sandbox, "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    assert "T21:00" in json.loads(converted)["target"]["datetime"]


@pytest.mark.timeout(15 * PATIENCE)
def test_a_container_and_a_repository_go_on_in_a_fork_and_after_a_pause(server, internet):
    def counts(sandbox):
        return [call(sandbox, f"{name}_count") for name in ("boxed", "github-acme-count")]

    machine = server.create("mcp-gateway")
    sh(machine, f"{TRUST_REGISTRY}; systemctl reload docker; echo mounted >/srv/word", user="root")
    sh(machine, f"until docker info | grep -q {REGISTRY}; do sleep 1; done")
    config = {
        "boxed": {"image": IMAGE, "args": ["/word"], "volumes": ["/srv/word:/word"], "envs": {"API_KEY": "secret-1"}},
        "github/acme/count": {
            "install_cmd": "echo installed >>word",
            "run_cmd": "sh server.sh word",
            "envs": {"API_KEY": "secret-2"},
        },
    }
    sandbox = server.create(snapshot_of(machine), mcp=config, envs=ENVS)
    assert tools(sandbox) == ["boxed_count", "github-acme-count_count"]
    assert counts(sandbox) == ["1 secret-1 mounted", "1 secret-2 installed"]

    visible = sh(sandbox, "ps -ewwo args; sudo journalctl -u mcp-gateway")
    assert "docker run" in visible
    assert "boxed: called with the key [hidden]" in visible
    assert "secret-" not in visible
    assert sandbox.get_mcp_token() not in visible

    # The copy's token comes from its file.
    (child,) = fork(sandbox, 1)
    assert counts(child) == counts(sandbox) == ["2 secret-1 mounted", "2 secret-2 installed"]
    sandbox.kill()
    child.pause()
    assert counts(child.connect(timeout=3600)) == ["3 secret-1 mounted", "3 secret-2 installed"]

    sh(child, "docker kill mcp-boxed")
    eventually(lambda: "boxed: running, started 2 times" in sh(child, "sudo mcp-gateway status"), "it is back")
    assert counts(child) == ["1 secret-1 mounted", "4 secret-2 installed"]

    child.pause(keep_memory=False)
    child.connect(timeout=3600)
    sh(child, "until sudo mcp-gateway status; do sleep 1; done")
    assert counts(child) == ["1 secret-1 mounted", "1 secret-2 installed"]


@pytest.mark.timeout(15 * PATIENCE)
def test_a_build_pulls_a_server_of_the_catalog_which_then_needs_no_network(server, internet):
    recipe = Template().from_template("mcp-gateway").set_envs(ENVS)
    recipe = recipe.run_cmd(f"{TRUST_REGISTRY}; echo built >/srv/word", user="root").add_mcp_server("wordCount")
    try:
        build(recipe, "counting")
        config = {"wordCount": {"apiKey": "secret-3", "wordFile": "/srv/word"}}
        sandbox = server.create("counting", mcp=config, allow_internet_access=False)
        assert call(sandbox, "count") == "1 secret-3 built"
        assert sh(sandbox, "docker inspect -f '{{.HostConfig.NetworkMode}}' mcp-wordcount") == "none"
    finally:
        delete_templates(server)


def test_the_sdk_finds_the_template_and_only_the_token_opens_the_gateway(server):
    count = {"command": "sh", "args": ["-c", SERVER.decode(), "sh", "/dev/null"]}
    sandbox = Sandbox.create(mcp={"count": count}, envs={"API_KEY": "inherited"}, **server.options)
    assert call(sandbox, "count") == "1 inherited "
    for headers in ({}, {"Authorization": "Bearer another"}):
        assert server.request("POST", "/mcp", {}, {"Host": sandbox.get_host(50005), **headers}).status == 401
    assert sh(sandbox, "cat /etc/mcp-gateway/.token 2>&1; true").endswith("Permission denied")


@pytest.mark.parametrize(
    ("template", "config", "cause"),
    [
        ("mcp-gateway", {"mine": {"command": "cat", "cwd": "/"}}, 'server "mine": it has no option "cwd"'),
        ("mcp-gateway", {"mine": {"command": "no-such-program"}}, "no-such-program: not found"),
        ("mcp-gateway", {"wordCount": {"colour": "red"}}, 'it has no option "colour", only word_file, api_key'),
        ("mcp-gateway", {"github/acme/missing": {"run_cmd": "true"}}, "git clone failed"),
        ("base", {}, "mcp-gateway: command not found"),
    ],
    ids=["option", "program", "catalog", "repository", "base"],
)
def test_a_bad_config_fails_the_create_with_its_cause(server, internet, template, config, cause):
    with pytest.raises(SandboxException, match=cause):
        server.create(template, mcp=config, envs=ENVS)
    assert server.listed() == {}

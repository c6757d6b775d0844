"""Images whose data is in a registry that is slow, locked or gone."""

import hashlib
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import CommandExitException
from harness import MIB, PATIENCE, count, eventually, sh
from images import Image, layer

FILES = {name: random.Random(name).randbytes(3 * MIB) for name in "abc"}


def push(registry):
    return Image(*(layer((name, data, {})) for name, data in FILES.items())).push(registry.address, "tests/files")


def verify(sandbox, name):
    assert sh(sandbox, f"md5sum </{name}").split()[0] == hashlib.md5(FILES[name]).hexdigest()


def test_a_first_pull_outlasts_its_client_and_the_retry_joins_it(server, registry, gateway):
    reference = gateway.reference(push(registry))
    gateway.stall()
    with pytest.raises(Exception, match=r"(?i)time"):
        server.create(reference, request_timeout=1)
    with ThreadPoolExecutor() as pool:
        retries = [pool.submit(server.create, reference) for _ in range(2)]
        assert gateway.stalled.wait(PATIENCE)
        gateway.flowing.set()
        for retry in retries:
            verify(retry.result(), "a")
    assert (gateway.manifests, server.status()["running"]) == (1, 2)
    assert registry.sent() < 10 * MIB


@pytest.fixture
def helper(gateway):
    """A credential helper that has the gateway's password, in the server's Docker configuration."""
    config = Path(os.environ["DOCKER_CONFIG"], "config.json")
    program = config.parent.with_name("bin") / "docker-credential-test"
    gateway.password = "secret"
    for path, text in {
        config: json.dumps({"credHelpers": {gateway.address: "test"}}),
        program: """#!/bin/sh\necho '{"Username": "tester", "Secret": "secret"}'""",
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    program.chmod(0o755)
    yield
    config.unlink()


@pytest.mark.usefixtures("helper")
def test_tokens_expire_and_cached_images_need_no_registry(server, registry, gateway):
    gateway.token_seconds = count(2, 10)
    reference = gateway.reference(push(registry))
    sandbox = server.create(reference)
    server.cli("cache", "clear")
    time.sleep(gateway.token_seconds)
    tokens = gateway.tokens
    verify(sandbox, "a")
    assert gateway.tokens > tokens

    registry.stop()
    os.kill(server.pid_of("images"), signal.SIGKILL)
    server.crash()
    sandbox.kill()
    verify(server.create(reference), "a")
    verify(server.create(reference, metadata={"agentenv.disk_mib": "300"}), "a")


@pytest.mark.slow
def test_a_stalled_registry_holds_up_only_its_readers(server, registry, gateway):
    reference = gateway.reference(push(registry))
    doomed, waiting, beside, other = (server.create(it) for it in (reference, reference, reference, "base"))
    server.cli("cache", "clear")
    gateway.stall()
    with ThreadPoolExecutor() as pool:
        pool.submit(verify, doomed, "a")
        assert gateway.stalled.wait(PATIENCE)
        read = pool.submit(verify, waiting, "b")
        assert (sh(beside, "echo alive"), sh(other, "git --version")[:3]) == ("alive", "git")
        doomed.kill()
        eventually(lambda: server.status()["slots"]["busy"] == 3, "its VMM has ended")
        os.kill(server.pid_of("images"), signal.SIGKILL)
        assert sh(other, "curl --version")[:4] == "curl"
        assert not read.done()
        gateway.flowing.set()
        read.result()


@pytest.mark.slow
def test_an_outage_fails_the_read_with_a_reason_unless_the_image_is_pinned(server, registry):
    reference = push(registry)
    with server.settings("registries.outage_seconds = 1"):
        sandbox = server.create(reference)
        sandbox.pause()
        server.cli("cache", "pin", sandbox.sandbox_id)
        server.cli("cache", "clear")
        assert sandbox.sandbox_id in server.cli("cache")
        registry.stop()
        verify(sandbox.connect(), "a")

        server.cli("cache", "unpin", sandbox.sandbox_id)
        server.cli("cache", "clear")
        with pytest.raises(CommandExitException, match="Input/output error"):
            sh(sandbox, "cat /b >/dev/null")
        assert f"the registry {registry.address} has been failing" in server.cli("logs", sandbox.sandbox_id)
        assert server.request("POST", "/sandboxes", {"templateID": reference + "x"}).status == 502
        with registry:
            verify(sandbox, "b")

"""Unmodified Harbor, with its own E2B environment and with our plug-in. make test-harbor runs this."""

import contextlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from building import delete_templates
from harness import PATIENCE, Server, eventually
from images import DIRECTORY, Image, bash_layer, guest_file, layer, packed, tools_layer
from internet import OTHER, PUBLIC, stand_in_internet
from registries import Registry

pytestmark = [pytest.mark.harbor, pytest.mark.timeout(20 * PATIENCE)]

REPO = Path(__file__).parent.parent
PLUG_IN = "agentenv_harbor:AgentenvEnvironment"
TOOLS = "sh awk chmod find grep head httpd mkdir nproc printf rm sleep tar timeout touch wc wget"


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("hub")) as registry:
        accounts = b"root:x:0:0::/root:/bin/sh\nworker:x:77:77::/tmp:/bin/sh\n"
        rest = layer(("etc/passwd", accounts, {}), ("tmp", None, DIRECTORY | {"mode": 0o1777}))
        for name, tag in (("bash", "5"), ("busybox", "stable")):
            Image(bash_layer(), tools_layer(*TOOLS.split()), rest).push(registry.address, f"library/{name}", tag)
        Image(packed(guest_file("base.tar").read_bytes())).push(registry.address, "library/python", "3.13-slim")
        server = Server(dict(os.environ))
        with server.settings(f'registries.mirrors = {{ "docker.io" = ["{registry.address}"] }}'):
            yield
            delete_templates(server)


@contextlib.contextmanager
def running(task, jobs, trials, *options, environment=PLUG_IN):
    command = [REPO / ".tools/harbor/bin/harbor", "run", "-p", task, "-a", "oracle", "-e", environment, "-o", jobs]
    command += ["--job-name", "job", "-k", str(trials), "-n", str(trials), "--timeout-multiplier", "10", *options]
    env = os.environ | {"HARBOR_TELEMETRY": "0", "HOME": str(jobs.parent)}
    # A process in the background inherits an ignored SIGINT.
    with subprocess.Popen(["env", "--default-signal=INT", *command], env=env, stdout=subprocess.DEVNULL) as harbor:
        try:
            yield harbor
        except BaseException:
            harbor.kill()
            raise


def results_of(jobs):
    return [json.loads(path.read_text()) for path in jobs.glob("job/*/result.json")]


def rewards(task, jobs, trials, *options, **more):
    with running(task, jobs, trials, *options, **more) as harbor:
        assert harbor.wait() == 0
    for result in results_of(jobs):
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
    return [result["verifier_result"]["rewards"]["reward"] for result in results_of(jobs)]


def write_task(folder, settings="", solution="true", test="true", **environment):
    reward = f"#!/bin/bash\nif (set -x; {test}); then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"
    files = {"task.toml": settings, "instruction.md": "Do it.", "tests/test.sh": reward}
    files["solution/solve.sh"] = f"#!/bin/bash\n{solution}\n"
    for name, text in (files | {f"environment/{name}": text for name, text in environment.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "environment").mkdir(exist_ok=True)
    return folder


def test_the_built_in_environment_runs_the_example(server, tmp_path):
    task = Path(shutil.copytree(REPO / "examples/harbor/intervals", tmp_path / "intervals"))
    before = {template["templateID"] for template in server.request("GET", "/templates").body}
    assert rewards(task, tmp_path / "right", 4, environment="e2b") == [1] * 4
    (template,) = (t for t in server.request("GET", "/templates").body if t["templateID"] not in before)
    assert template["buildCount"] == 1
    (task / "solution/solve.sh").write_text("#!/bin/sh\nsed -i 's/in intervals:/in sorted(intervals):/' /app/*.py")
    assert rewards(task, tmp_path / "wrong", 1, environment="e2b") == [0]
    assert server.listed() == {}


DOCKERFILE = """FROM bash:5 AS first
RUN cat /proc/sys/kernel/random/uuid >/built
FROM bash:5
COPY --from=first /built /built
COPY --chmod=755 start /
RUN mkdir -m 777 /app
WORKDIR /app
USER worker
ENTRYPOINT ["/start"]
CMD ["sh", "-c", "echo 1 >from-cmd; sleep infinity"]
"""
START = """#!/bin/sh
cat /proc/sys/kernel/random/uuid >started
echo "$WORD" >index.html
httpd -p 8080
exec "$@"
"""


def test_the_trials_of_one_container_share_a_build_and_a_start_and_nothing_else(server, tmp_path):
    settings = '[environment]\ncpus = 1\nmemory_mb = 384\nenv = { WORD = "a $word" }'
    test = """cat /built started >/logs/verifier/origin
        [[ $(id -un) == worker && $(nproc) == 1 && $(wget -qO- 127.0.0.1:8080) == "a \\$word" ]] &&
        [[ $(cat /app/marks) == mine && ! -e from-cmd ]]"""
    task = write_task(tmp_path / "single", settings, "echo mine >>marks", test, Dockerfile=DOCKERFILE, start=START)
    assert rewards(task, tmp_path / "right", 8) == [1] * 8
    (task / "solution/solve.sh").write_text("#!/bin/sh\necho other >>marks")
    assert rewards(task, tmp_path / "wrong", 8) == [0] * 8
    origins = [path.read_text() for path in tmp_path.glob("*/job/*/verifier/origin")]
    assert (len(origins), len(set(origins))) == (16, 1)
    (task / "tests/test.sh").write_text("#!/bin/sh\ncat from-cmd >/logs/verifier/reward.txt")
    assert rewards(task, tmp_path / "own command", 1, "--ek", "keep_cmd=true") == [1]
    assert server.listed() == {}


def seconds_to_start(result):
    began, ended = (datetime.fromisoformat(result["environment_setup"][end]) for end in ("started_at", "finished_at"))
    return (ended - began).total_seconds()


def test_each_trial_has_its_own_copy_of_two_services(server, tmp_path):
    task = Path(shutil.copytree(REPO / "examples/harbor/ledger", tmp_path / "ledger"))
    # The verifier wants exactly one entry, which it would not find in a ledger that another trial had used.
    assert rewards(task, tmp_path / "right", 8) == [1] * 8
    settings = (task / "task.toml").read_text()
    (task / "task.toml").write_text(f'artifacts = [{{ source = "/tmp/entries", service = "ledger" }}]\n{settings}')
    (task / "solution/solve.sh").write_text("#!/bin/sh\nwget -qO- --post-data 41 http://ledger/cgi-bin/entries")
    assert rewards(task, tmp_path / "wrong", 2) == [0] * 2
    assert [path.read_text() for path in tmp_path.glob("wrong/job/*/artifacts/**/entries")] == ["41\n"] * 2
    logs = "".join(path.read_text() for path in tmp_path.glob("*/job/*/trial.log"))
    (cold,) = re.findall(r"compose up took (\S+) s", logs)
    warm = statistics.median(map(seconds_to_start, results_of(tmp_path / "wrong")))
    print(f"A cold compose up took {cold} s, and the start of a trial {warm:.1f} s")
    assert server.listed() == {}


def test_a_prebuilt_image_under_a_policy_that_changes(server, tmp_path):
    settings = f"""[environment]\ndocker_image = "bash:5"\nworkdir = "/tmp"\nnetwork_mode = "no-network"
        [agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{PUBLIC}"]"""
    probe = f"for at in {PUBLIC} {OTHER}; do timeout 10 wget -qO /dev/null $at && echo $at; done"
    test = f'[[ $(cat reached given) == "{PUBLIC}\nfile" && -z $({probe}) ]]'
    task = write_task(tmp_path / "policy", settings, f"{probe} >reached; true", test, given="file")
    with stand_in_internet(tmp_path):
        assert rewards(task, tmp_path / "jobs", 2) == [1, 1]


def test_a_failed_build_fails_every_trial_with_its_output(server, tmp_path):
    task = write_task(tmp_path / "broken", Dockerfile="FROM bash:5\nRUN echo the $(echo cause); false")
    log = Path(server.env["AGENTENV_LOG"])
    before = len(log.read_text())
    with running(task, tmp_path / "jobs", 3):
        pass
    errors = [result["exception_info"]["exception_message"] for result in results_of(tmp_path / "jobs")]
    assert ["the cause" in error for error in errors] == [True] * 3
    assert log.read_text()[before:].count("made=default/harbor-broken:") == 1


@pytest.mark.parametrize(("during", "count"), [("harbor.trial", 3), ("harbor.parent", 1)])
def test_an_interrupt_leaves_no_sandbox(server, tmp_path, during, count):
    stack = {"docker-compose.yaml": "services: {main: {healthcheck: {test: 'false', start_period: 1h}}}"}
    settings = '[environment]\ndocker_image = "bash:5"\ncpus = 1\nmemory_mb = 256'
    task = write_task(tmp_path / "long", settings, "sleep 86400", **(stack if during == "harbor.parent" else {}))
    with running(task, tmp_path / "jobs", 3) as harbor:

        def begun():
            return sum(during in it["metadata"] for it in server.listed().values()) == count

        eventually(begun, "the sandboxes run", 5 * PATIENCE)
        harbor.send_signal(signal.SIGINT)
    assert server.listed() == {}

"""The template docker: Docker, Compose and systemd. Run these with make test-docker."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
from harness import PATIENCE, eventually, fork, loss_reason, sh, spawn
from images import Image, layer, packed, tools_layer
from internet import HOST, OTHER, PUBLIC, stand_in_internet
from registries import Registry

pytestmark = pytest.mark.docker

REGISTRY = f"{PUBLIC}:5000"
# Nested emulation has time for one copy.
COPIES = 1 if "TEST_PATIENCE" in os.environ else 4

START_POSTGRES = b"""#!/bin/sh -e
if [ ! -f "$PGDATA/PG_VERSION" ]; then
  initdb --auth=trust --no-locale --data-checksums
  echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c jit=off -c authentication_timeout=600
"""

COMPOSE = f"""
services:
  db:
    image: {REGISTRY}/postgres:V1
    restart: always
    volumes: ["data:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -h, localhost]
      # Under emulation each check is costly, so they stop once one has passed.
      start_interval: {PATIENCE // 20}s
      start_period: 2h
      interval: 2h
      timeout: 10m
  web:
    image: {REGISTRY}/shop:V1
    restart: always
    ports: ["80:8000"]
    depends_on: {{db: {{condition: service_healthy}}}}
volumes:
  data:
"""


@pytest.fixture(scope="module")
def public_registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("internet")
    with stand_in_internet(folder) as there, Registry(folder, there, REGISTRY):
        Image(tools_layer("sh", "wget", "sleep", "cat")).push(REGISTRY, "busybox")
        yield


@pytest.fixture
def machine(server, public_registry):
    sandbox = server.create("docker", timeout=86400)
    sandbox.files.write("/etc/docker/daemon.json", json.dumps({"insecure-registries": [REGISTRY]}), user="root")
    sh(sandbox, f"sudo systemctl reload docker; until docker info | grep -q {REGISTRY}; do sleep 1; done")
    return sandbox


def patiently(sandbox, script):
    return sandbox.commands.run(script, timeout=10 * PATIENCE, request_timeout=PATIENCE).stdout.strip()


def push_stack():
    debian = packed((Path(os.environ["AGENTENV_CACHE"]) / "stack.tar").read_bytes(), level=0)
    environment = ["PATH=/usr/lib/postgresql/15/bin:/usr/bin:/bin", "PGDATA=/var/lib/postgresql/data", "PGHOST=/tmp"]
    database = {"Cmd": ["/start"], "User": "postgres", "Env": environment, "StopSignal": "SIGINT"}
    Image(debian, layer(("start", START_POSTGRES, {})), config=database).push(REGISTRY, "postgres")
    shop = layer(("shop.py", (Path(__file__).parent / "guest/shop.py").read_bytes(), {}))
    Image(debian, shop, config={"Cmd": ["python3", "/shop.py"]}).push(REGISTRY, "shop")


@pytest.mark.timeout(20 * PATIENCE)
def test_a_compose_stack_forks_under_load_and_survives_a_pause_and_a_start_from_disk(server, machine):
    def call(sandbox, method, path="/"):
        return server.request(method, path, headers={"Host": sandbox.get_host(80)})

    def rows(sandbox):
        eventually(lambda: call(sandbox, "GET").status == 200, "the shop answers", 5 * PATIENCE)
        return call(sandbox, "GET").body

    def check_database(sandbox):
        patiently(sandbox, "docker compose exec -T db pg_amcheck --install-missing --heapallindexed postgres")

    push_stack()
    machine.files.write("compose.yaml", COMPOSE)
    patiently(machine, "docker compose up --detach --wait --quiet-pull")
    assert rows(machine) == []

    acknowledged, stop = [], threading.Event()

    def load():
        while not stop.is_set():
            name = f"load{len(acknowledged)}"
            assert call(machine, "POST", f"/{name}").status == 200
            acknowledged.append(name)

    # One client is outside, and one inside, which goes on in each copy.
    inside = spawn(machine, "while [ ! -e stop ]; do curl -sfXPOST localhost/inner$((++n)); done")
    client = threading.Thread(target=load)
    client.start()
    try:
        eventually(lambda: len(acknowledged) >= 5, "orders come in", 5 * PATIENCE)
        so_far = list(acknowledged)
        copies = fork(machine, COPIES)
        eventually(lambda: len(acknowledged) >= len(so_far) + 3, "the source goes on", 5 * PATIENCE)
    finally:
        stop.set()
        client.join()
    everyone = [machine, *copies]
    for sandbox in everyone:
        assert inside in [process.pid for process in sandbox.commands.list()]
        sandbox.files.write("stop", "")
    for sandbox in everyone:
        assert call(sandbox, "POST", f"/own-{sandbox.sandbox_id}").status == 200
    for sandbox in everyone:
        found = rows(sandbox)
        assert set(so_far) <= set(found)
        assert [name for name in found if name.startswith("own")] == [f"own-{sandbox.sandbox_id}"]
        check_database(sandbox)

    for sandbox in everyone[:-1]:
        sandbox.kill()
    survivor = everyone[-1]
    before = rows(survivor)
    survivor.pause()
    assert rows(survivor.connect(timeout=86400)) == before
    survivor.pause(keep_memory=False)
    assert rows(survivor.connect(timeout=86400)) == before
    check_database(survivor)


UNITS = {
    "counter.service": "[Service]\nExecStart=sh -c 'while sleep 1; do echo counted $((n += 1)); done'\n"
    "[Install]\nWantedBy=multi-user.target\n",
    "chime.service": "[Service]\nType=oneshot\nExecStart=echo chimed\n",
    "chime.timer": "[Timer]\nOnCalendar=*:*:0/5\nAccuracySec=1\n[Install]\nWantedBy=timers.target\n",
}


def test_systemd_runs_a_users_service_and_timer_in_a_fork_too(server):
    def both_go_on(sandbox):
        for unit, word in (("counter", "counted"), ("chime", "chimed")):
            count = f"journalctl -b -u {unit} -o cat | grep -c ^{word}; true"
            before = int(sh(sandbox, count))
            eventually(lambda count=count, before=before: int(sh(sandbox, count)) > before, f"{unit} has printed")
        assert sh(sandbox, "systemctl is-system-running || systemctl --failed") == "running"

    sandbox = server.create("docker")
    assert sh(sandbox, "systemctl is-system-running; cat /proc/1/comm").split() == ["running", "systemd"]
    for name, text in UNITS.items():
        sandbox.files.write(f"/etc/systemd/system/{name}", text, user="root")
    sh(sandbox, "sudo systemctl enable --now counter.service chime.timer")
    both_go_on(sandbox)
    (child,) = fork(sandbox, 1)
    sandbox.kill()
    both_go_on(child)

    # A command's PID is the one that the sandbox knows it by.
    pid = spawn(child, "exec sleep 1000")
    eventually(lambda: sh(child, f"cat /proc/{pid}/comm") == "sleep", "it runs")
    assert child.commands.kill(pid)


def test_a_shutdown_by_init_says_how_and_enabled_units_start_again(server):
    sandbox = server.create("docker")
    sandbox.files.write("/etc/systemd/system/counter.service", UNITS["counter.service"], user="root")
    sh(sandbox, "sudo systemctl enable counter.service")
    for command, reason in {"reboot": "rebooted", "halt": "halted", "poweroff -f": "powered off"}.items():
        cut_off = server.run("exec", "--user", "root", sandbox.sandbox_id, "sh", "-c", f"{command}; sleep 1000")
        assert reason in cut_off.stderr
        assert reason in loss_reason(server, sandbox)
        server.cli("resume", "--from-disk", sandbox.sandbox_id)
        assert sh(sandbox, "systemctl is-active counter docker").split() == ["active", "active"]


def test_egress_rules_bind_containers(machine):
    def reached(network):
        script = "; ".join(f"busybox timeout 5 wget -qO- http://{host}/ || echo -" for host in ("stand-in.test", OTHER))
        return sh(machine, f"docker run --rm --network {network} {REGISTRY}/busybox:V1 sh -c '{script}'").split()

    sh(machine, "docker network create own")
    assert reached("bridge") == reached("own") == [HOST, HOST]
    machine.update_network({"allow_out": ["stand-in.test"], "deny_out": ["0.0.0.0/0"]})
    assert reached("own") == reached("host") == [HOST, "-"]
    machine.update_network({"deny_out": ["0.0.0.0/0"]})
    assert reached("bridge") == ["-", "-"]


def test_the_cgroup_that_a_capture_freezes_and_thaws_has_the_containers(machine):
    container = sh(machine, f"docker run --detach --cpus 1 --memory 64m {REGISTRY}/busybox:V1 sleep 10000")
    events = f"/sys/fs/cgroup/system.slice/docker-{container}.scope/cgroup.events"
    # A capture is over too soon to look, so this freezes by hand. Only the agent can then thaw.
    spawn(machine, "echo 1 | sudo tee /sys/fs/cgroup/cgroup.freeze")
    eventually(lambda: "frozen 1" in machine.files.read(events), "the container is frozen")
    (child,) = fork(machine, 1)
    assert "frozen 0" in machine.files.read(events)
    assert abs(int(sh(child, f"docker exec {container} busybox date +%s")) - time.time()) < PATIENCE


def test_buildx_builds_and_the_user_may_run_the_daemon_without_an_init(server, machine):
    stages = f"FROM {REGISTRY}/busybox:V1 AS first\nRUN echo built >/word\nFROM first\nCOPY --from=first /word /copy\n"
    machine.files.write("context/Dockerfile", stages)
    patiently(machine, "docker buildx build --quiet --tag mine context")
    assert sh(machine, "docker info --format '{{.Driver}}'; docker run mine cat /copy").split() == ["overlay2", "built"]

    plain = server.create(machine.create_snapshot().snapshot_id, metadata={"agentenv.init": "none"})
    sh(plain, "containerd >/tmp/containerd.log 2>&1 & until ctr version; do sleep 1; done", user="root")
    sh(plain, "dockerd >/tmp/dockerd.log 2>&1 & until docker ps; do sleep 1; done", user="root")
    script = "docker info --format '{{.Driver}} {{.CgroupDriver}}'; docker run --memory 64m mine cat /copy"
    assert sh(plain, script).split() == ["overlay2", "cgroupfs", "built"]


def test_base_has_the_tools_of_e2bs(sandbox):
    sandbox.files.write("hello.c", '#include <stdio.h>\nint main() { puts("compiled"); }')
    assert sh(sandbox, "make -s hello && ./hello && node -p 6*7").split() == ["compiled", "42"]
    sh(sandbox, "for tool in npm yarn gh jq git pip g++ wget; do $tool --version || exit; done")

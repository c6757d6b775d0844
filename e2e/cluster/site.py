"""etcd, an S3 store and nodes, on a bridge inside the sealed namespace of scripts/with-server."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import PATIENCE, Server, eventually
from internet import ip
from panics import check_no_panic

HUB, ETCD_PORT, S3_PORT, PEER_PORT = "192.168.77.1", 2379, 8333, 8001
LEASE = 8


def issue(work: Path, name: str, address: str, ca: str = "ca") -> None:
    """Write NAME.pem and NAME.key, for use as a server and as a client, and first the CA if need be."""
    new = "openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -subj /CN={0} -keyout {0}.key -out {0}.pem"
    leaf = f" -CA {ca}.pem -CAkey {ca}.key -addext subjectAltName=IP:{address} -addext basicConstraints=CA:false"
    for command in [new.format(ca)] * (not (work / f"{ca}.pem").exists()) + [new.format(name) + leaf]:
        subprocess.run(command.split(), cwd=work, check=True, capture_output=True)


class Daemon:
    """A process with all that it starts, which a kill ends at once, as a power cut would."""

    def __init__(self, log: Path, *command: str, env: dict[str, str] | None = None) -> None:
        self.log, self.command, self.env = log, command, env
        self.process: subprocess.Popen[bytes] | None = None

    def launch(self, *prefix: str) -> None:
        alone = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*prefix, *alone, *self.command], env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self) -> None:
        if process := self.process:
            # The first process of a namespace ends only after all the others.
            for first in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                os.kill(int(first), 9)
            process.wait(PATIENCE)
        self.process = None


class Etcd(Daemon):
    def __init__(self, work: Path) -> None:
        self.work, self.url = work, f"https://{HUB}:{ETCD_PORT}"
        tls = f"--cert-file={work}/hub.pem --key-file={work}/hub.key --trusted-ca-file={work}/ca.pem --client-cert-auth"
        urls = f"--listen-client-urls={self.url} --advertise-client-urls={self.url}"
        super().__init__(work / "etcd.log", *f"etcd --data-dir={work}/etcd {urls} {tls}".split())

    def get(self, path: str) -> str:
        login = f"curl -sf -m 5 --cacert ca.pem --cert hub.pem --key hub.key {self.url}{path}"
        return subprocess.run(login.split(), cwd=self.work, capture_output=True, text=True, check=False).stdout

    def start(self) -> None:
        self.launch()
        eventually(lambda: "true" in self.get("/health"), "etcd is up")

    def revision(self) -> int:
        (line,) = (x for x in self.get("/metrics").splitlines() if x.startswith("etcd_debugging_mvcc_current_revision"))
        return int(float(line.split()[1]))


class S3(Daemon):
    def __init__(self, work: Path) -> None:
        self.work, self.url = work, f"https://{HUB}:{S3_PORT}"
        login = {"name": "t", "credentials": [{"accessKey": "tester", "secretKey": "hunter2"}], "actions": ["Admin"]}
        (work / "s3.json").write_text(json.dumps({"identities": [login]}))
        (work / "s3.key").write_text("hunter2\n")
        (work / "s3").mkdir()
        command = (
            f"-logtostderr server -dir={work}/s3 -ip={HUB} -master.telemetry=false -master.peers=none"
            f" -master.volumeSizeLimitMB=4096 -volume.max=64 -volume.minFreeSpace=0 -volume.port=8380"
            f" -filer.localSocket={work}/filer.sock -s3.localSocket={work}/s3.sock -s3 -s3.port.iceberg=0"
            f" -s3.port={S3_PORT} -s3.config={work}/s3.json -s3.cert.file={work}/hub.pem -s3.key.file={work}/hub.key"
        )
        # Its parts meet at fixed paths in /tmp, where two stores would mix. The program may be under /tmp too.
        apart = 'exec 3<"$(command -v weed)" && mount -t tmpfs tmp /tmp && exec /proc/self/fd/3 "$@"'
        super().__init__(work / "s3.log", "sh", "-c", apart, "weed", *command.split())

    def curl(self, method: str, path: str, *more: str) -> subprocess.CompletedProcess[str]:
        login = "curl -sf -m 20 --cacert ca.pem --aws-sigv4 aws:amz:us-east-1:s3 --user tester:hunter2"
        unsigned = ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        command = [*login.split(), *unsigned, "-X", method, *more, f"{self.url}/sandboxes{path}"]
        return subprocess.run(command, cwd=self.work, capture_output=True, text=True, errors="replace", check=False)

    def start(self) -> None:
        def writable() -> bool:
            self.curl("PUT", "")
            return self.curl("PUT", "/probe", "-d", "x" * 2000).returncode == 0

        self.launch()
        eventually(writable, "the S3 store is up")

    def keys(self, prefix: str) -> list[str]:
        found: list[str] = []
        while True:
            after = f"&start-after={found[-1]}" if found else ""
            page = self.curl("GET", f"?list-type=2&prefix={prefix}{after}".replace("/", "%2F"))
            page.check_returncode()
            found += [part.split("</Key>")[0] for part in page.stdout.split("<Key>")[1:]]
            if "<IsTruncated>true" not in page.stdout:
                return found

    def settings(self, prefix: str) -> str:
        keys = f'access_key = "tester"\nsecret_key_file = "{self.work}/s3.key"\nca_file = "{self.work}/ca.pem"'
        return f'[s3]\nurl = "{self.url}"\nbucket = "sandboxes"\nprefix = "{prefix}"\n{keys}\n'


class Node(Server):
    """A host with a network namespace and a data folder of its own."""

    def __init__(self, site: "Site", name: str, number: int) -> None:
        self.site, self.name, self.address = site, name, f"192.168.77.{number}"
        self.work = site.work / name
        self.work.mkdir()
        issue(site.work, name, self.address)
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep inf"], stdout=subprocess.PIPE)
        assert self.holder.stdout
        with self.holder.stdout as ready:
            ready.readline()
        self.inside = ("nsenter", f"--net=/proc/{self.holder.pid}/ns/net")
        self.link = f"node{number}"
        ip(f"link add {self.link} up master site type veth peer name lan netns {self.holder.pid}")
        for command in (f"address add {self.address}/24 dev lan", "link set lan up", "link set lo up"):
            ip(command, *self.inside)
        url, log = f"http://{self.address}:8000", self.work / "server.log"
        own = {"AGENTENV_CONFIG": f"{self.work}/config.toml", "AGENTENV_DATA_DIR": f"{self.work}/data"}
        super().__init__({**os.environ, **own, "AGENTENV_LOG": str(log), "E2B_API_URL": url, "E2B_SANDBOX_URL": url})
        self.daemon = Daemon(log, "sh", "-c", "while :; do agentenv serve; [ $? = 1 ] && exit; done", env=self.env)
        self.replace_disk()

    def replace_disk(self) -> None:
        shutil.rmtree(self.data_dir, ignore_errors=True)
        shutil.copytree(os.environ["AGENTENV_PREPARED"], self.data_dir)

    def configure(self, more: str = "", bucket: str | None = None, cluster: str | None = None) -> None:
        """more has dotted keys, or goes on the section [s3] after a line with only that."""
        dotted, _, of_bucket = more.partition("[s3]")
        text = f'listen = "0.0.0.0:8000"\ninsecure_http = true\nrun_dir = "{self.work}/run"\nsupervisor = "plain"\n'
        text += f'network.dns = []\nsandbox.idle_slots = 1\nregistries.plain_http = ["{HUB}"]\n{dotted}\n'
        if bucket:
            text += self.site.s3.settings(bucket) + of_bucket + "\n"
        if cluster:
            work = self.site.work
            text += f'[cluster]\netcd = ["{self.site.etcd.url}"]\nprefix = "/{cluster}"\nname = "{self.name}"\n'
            text += f'address = "{self.address}:{PEER_PORT}"\nlease_seconds = {LEASE}\nca_file = "{work}/ca.pem"\n'
            text += f'cert_file = "{work}/{self.name}.pem"\nkey_file = "{work}/{self.name}.key"\n'
        (self.work / "config.toml").write_text(text)

    def launch(self) -> None:
        self.daemon.launch(*self.inside)

    def healthy(self) -> bool:
        try:
            return self.request("GET", "/health").status == 204
        except OSError:
            return False

    def start(self) -> None:
        self.launch()
        eventually(self.healthy, f"{self.name} serves")

    def local(self, *args: str) -> str:
        """Run the CLI on the node's own socket."""
        return Server({name: value for name, value in self.env.items() if not name.startswith("E2B_")}).cli(*args)

    def kill(self) -> None:
        self.daemon.kill()

    def stop(self) -> None:
        self.kill()
        ip(f"link delete {self.link}")  # a namespace takes its links with it only some time later
        self.holder.kill()
        self.holder.wait()
        if self.daemon.log.exists():
            check_no_panic(self.daemon.log.read_text(errors="replace"))

    def nft(self, script: str) -> None:
        subprocess.run([*self.inside, "nft", "-f", "-"], input=script, text=True, check=True)

    def cut(self, *ports: int) -> None:
        """Drop all its traffic on some of the site's ports. Clients still reach it."""
        listed = ", ".join(map(str, ports))
        drop = f"tcp dport {{ {listed} }} drop; tcp sport {{ {listed} }} drop;"
        chains = (f"chain {hook} {{ type filter hook {hook} priority 0; {drop} }};" for hook in ("input", "output"))
        self.nft(f"table inet cut {{ {' '.join(chains)} }}\n")

    def heal(self) -> None:
        self.nft("table inet cut\ndelete table inet cut\n")

    def info(self, sandbox_id: str) -> Any:
        """The sandbox as listed, even a lost one, or None."""
        return self.listed().get(sandbox_id)


class Site:
    def __init__(self, work: Path, undo: contextlib.ExitStack) -> None:
        routes = subprocess.check_output(["ip", "route", "show", "default"])
        assert not routes, "this namespace has a way out, so the site's addresses could be real ones"
        self.work, self.undo, self.numbers = work, undo, itertools.count(11)
        ip("link add site up type bridge")
        undo.callback(ip, "link delete site")
        ip(f"address add {HUB}/24 dev site")
        issue(work, "hub", HUB)
        self.etcd, self.s3 = Etcd(work), S3(work)
        for daemon in (self.etcd, self.s3):
            undo.callback(daemon.kill)
            daemon.start()

    def node(self, name: str) -> Node:
        node = Node(self, name, next(self.numbers))
        self.undo.callback(node.stop)
        return node

    def cluster(self, more: str = "", names: str = "abc") -> list[Node]:
        """Nodes that have each been set up on their own, with one key for all."""
        nodes = [self.node(name) for name in names]
        for node in nodes:
            node.configure(more, bucket="all", cluster="all")
            node.start()
        key = nodes[0].local("key", "create", "--team", "default", "--role", "admin")
        for node in nodes:
            node.env["E2B_API_KEY"] = key
        return nodes

    def logs(self, lines: int = 25) -> str:
        return "\n".join(
            f"{log.parent.name}: {line}"
            for log in sorted(self.work.glob("*/server.log"))
            for line in [x for x in log.read_text().splitlines() if "msg=audit" not in x][-lines:]
        )


@contextlib.contextmanager
def open_site() -> Iterator[Site]:
    with contextlib.ExitStack() as undo:
        work = undo.enter_context(tempfile.TemporaryDirectory(dir=Path(os.environ["AGENTENV_CONFIG"]).parent))
        yield Site(Path(work), undo)


@contextlib.contextmanager
def balancer(nodes: list[Node]) -> Iterator[dict[str, str]]:
    """Give each connection to the next node that takes it. Yields the variables that lead there."""
    turns = itertools.cycle(nodes)

    def copy(source: socket.socket, sink: socket.socket) -> None:
        try:
            while data := source.recv(1 << 18):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            for end in (source, sink):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def relay(client: socket.socket) -> None:
        with client:
            for node in itertools.islice(turns, len(nodes)):
                with contextlib.suppress(OSError), socket.create_connection((node.address, 8000)) as server:
                    for end in (client, server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    back = threading.Thread(target=copy, args=(server, client), daemon=True)
                    back.start()
                    copy(client, server)
                    back.join()
                    return

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        yield nodes[0].env | {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_DOMAIN": f"localhost:{port}"}
        listener.shutdown(socket.SHUT_RDWR)

"""Dockerfiles that agentenv build and docker build must agree on, and the images that they start from."""

import gzip
import lzma
import os
from dataclasses import dataclass, field
from pathlib import Path

from images import DIRECTORY, Image, Member, archive, busybox, hard_link, layer, symlink

APPLETS = "sh ash awk cat chmod chown cp date dd echo env false find grep head id ln ls md5sum mkdir mkfifo mknod mv \
printf pwd readlink rm sed sleep sort stat tar test touch tr true wc wget xargs"


def base_images() -> dict[str, Image]:
    """By reference."""
    folders: list[Member] = [(name, None, DIRECTORY) for name in ("bin", "etc", "root", "home", "lib", "usr", "var")]
    system = layer(
        *folders,
        ("tmp", None, DIRECTORY | {"mode": 0o1777}),
        ("bin/busybox", busybox(), {}),
        *((f"bin/{name}", None, symlink("busybox")) for name in APPLETS.split()),
        ("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n", {"mode": 0o644}),
        ("etc/group", b"root:x:0:\napp:x:1001:\nstaff:x:50:app\n", {"mode": 0o644}),
        ("home/app", None, DIRECTORY | {"uid": 1000, "gid": 1001}),
    )
    service = layer(("srv", None, DIRECTORY | {"uid": 1000}), ("srv/old", b"from the base\n", {"uid": 1000}))
    defaults = {"User": "app", "WorkingDir": "/srv", "Env": ["PATH=/opt/bin:/bin", "MODE=base"], "Cmd": ["true"]}
    triggers = {"OnBuild": ["COPY note /triggered", "RUN echo ran >>/triggered"], "Shell": ["/bin/sh", "-ec"]}
    return {
        "docker.io/library/tiny:latest": Image(system),
        "ghcr.io/acme/service:1.2": Image(system, service, config=defaults),
        "docker.io/acme/onbuild:latest": Image(system, config=triggers),
    }


@dataclass
class Case:
    dockerfile: str
    # A name can end in " -> TARGET" for a link, or in " MODE".
    files: dict[str, str | bytes] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    # A line of the comparison that shows that the case has had its effect.
    shows: str = ""

    def write(self, folder: Path) -> Path:
        for entry, content in {"Dockerfile": self.dockerfile, **self.files}.items():
            name, _, target = entry.partition(" -> ")
            name, _, mode = name.rpartition(" ") if name[-3:].isdigit() else (name, "", "644")
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if target:
                os.symlink(target, path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                path.chmod(int(mode, 8))
        return folder


PACKAGE = archive(
    ("pkg", None, DIRECTORY | {"mode": 0o750, "uid": 7, "gid": 8}),
    ("pkg/tool", b"tool", {"mode": 0o4755}),
    ("pkg/same", None, hard_link("pkg/tool") | {"mode": 0o4755}),
    ("pkg/link", None, symlink("tool")),
)
TREE: dict[str, str | bytes] = {"src/a.py": "a", "src/b.txt": "b", "src/deep/c.py": "c", "src/run 755": "#!/bin/sh"}

CASES = {
    "only-from": Case("FROM tiny\n", shows="uid=0(root)"),
    "inherited": Case("FROM ghcr.io/acme/service:1.2\nRUN echo $MODE $PATH >here; id >who\n", shows="/srv/here"),
    "stages": Case(
        """FROM tiny AS tools
RUN mkdir /out && echo built >/out/tool && chown 5:6 /out/tool && touch /left-behind
FROM tools AS unused
RUN false
FROM ghcr.io/acme/service:1.2
COPY --from=tools /out /opt/out
COPY --from=0 /out/tool ./
""",
        shows="/opt/out/tool regular file 644 5:6",
    ),
    "target": Case(
        "FROM tiny AS one\nENV STAGE=one\nFROM one AS two\nRUN echo $STAGE >/two\nFROM two\nRUN false\n",
        options=("--target", "two"),
        shows="/two",
    ),
    "from-image-copy": Case("FROM tiny\nCOPY --from=ghcr.io/acme/service:1.2 /srv /copied\n", shows="/copied/old"),
    "scratch": Case("FROM tiny AS full\nFROM scratch\nCOPY --from=full / /\nCOPY note /\n", {"note": "n"}),
    "arg-before-from": Case(
        """ARG HOST=ghcr.io
ARG VERSION=0
FROM ${HOST}/acme/service:${VERSION}
RUN echo "[$VERSION]" >outside
ARG VERSION
ENV SEEN=$VERSION
""",
        options=("--build-arg", "VERSION=1.2"),
        shows="SEEN=1.2",
    ),
    "args": Case(
        "FROM tiny\nARG A=default B\nARG TARGETARCH\nARG ONLY_HERE=1\nENV A=$A B=$B ARCH=$TARGETARCH",
        options=("--build-arg", 'B=x, "y"=$z `id`', "--build-arg", "UNUSED=1"),
        shows='B=x, "y"=$z `id`',
    ),
    "heredocs": Case(
        """FROM tiny
ARG WHO=world
RUN <<EOF
set -e
mkdir /made
echo "$WHO" >/made/one
EOF
COPY <<EOF /made/expanded
hello $WHO
EOF
COPY --chmod=755 <<-'EOF' /made/literal
	#!/bin/sh
	echo $WHO
EOF
RUN <<A cat >/made/a && <<B cat >/made/b
first
A
second
B
""",
        shows="/made/literal regular file 755",
    ),
    "cache-mount": Case(
        """FROM tiny
RUN --mount=type=cache,id=case,target=/cache echo kept >/cache/file
RUN --mount=type=cache,id=case,target=/cache cp /cache/file /from-cache
""",
        shows="/from-cache",
    ),
    "other-mounts": Case(
        """FROM tiny
RUN --mount=type=bind,source=src,target=/in --mount=type=tmpfs,target=/t cp -r /in /t/x && cp -r /t/x /out
RUN --network=none --mount=type=secret,id=absent ls /sys/class/net | grep -c eth >/links || true
""",
        TREE,
        shows="/out/deep/c.py",
    ),
    "add-archives": Case(
        "FROM tiny\nADD p.tar.gz /gz/\nADD p.tar /plain\nADD disguised.bin /xz/\nADD fake.tar.gz /\nCOPY p.tar /kept\n",
        {"p.tar.gz": gzip.compress(PACKAGE), "p.tar": PACKAGE, "disguised.bin": lzma.compress(PACKAGE)}
        | {"fake.tar.gz": "text"},
        shows="/gz/pkg/tool regular file 4755",
    ),
    "dockerignore": Case(
        "FROM tiny\nCOPY . /ctx\n",
        TREE
        | {".dockerignore": "# note\n**/*.py\n!src/deep/c.py\n/logs\n!logs/keep\nDockerfile\n .dockerignore \n"}
        | {"logs/keep": "k", "logs/drop": "d", "other/logs": "o"},
        shows="/ctx/logs/keep",
    ),
    "own-dockerignore": Case(
        "this one is not used",
        TREE
        | {"ci/test.Dockerfile": "FROM tiny\nCOPY . /ctx\n", "ci/test.Dockerfile.dockerignore": "*\n!src\nsrc/deep"}
        | {".dockerignore": "src"},
        options=("-f", "ci/test.Dockerfile"),
        shows="/ctx/src/a.py",
    ),
    "chown-chmod": Case(
        """FROM tiny
COPY --chown=app src /by-name
COPY --chown=app:staff --chmod=640 src/a.py /new/folders/a
COPY --chown=4242 src/b.txt /number
ADD --chown=1:2 src/deep /added
""",
        TREE,
        shows="/new/folders/a regular file 640 1000:50",
    ),
    "copy-forms": Case(
        """FROM tiny
WORKDIR /w
COPY src/*.py src/?.txt globbed/
COPY ["with space", "é $x/"]
COPY src src/deep merged/
COPY src/a.py renamed
COPY absent* src/run ./
COPY --link src /linked
""",
        TREE | {"with space": "s"},
        shows="/w/merged/c.py",
    ),
    "links": Case(
        "FROM tiny\nRUN mkdir /real && ln -s real /alias\nCOPY . /alias/\nCOPY near /followed\n",
        {"file 600": "f", "near -> file": "", "far -> /etc/passwd": "", "d/dangling -> ../nowhere": ""},
        shows="/real/far symbolic link",
    ),
    "shell": Case(
        """FROM tiny
RUN echo $0 >/default; echo {a,b} >/braces
SHELL ["/bin/env", "FROM_SHELL=yes", "/bin/ash", "-c"]
RUN echo $0 $FROM_SHELL >/chosen
RUN ["/bin/touch", "/$NOT_EXPANDED"]
""",
        shows="/$NOT_EXPANDED",
    ),
    "expansion": Case(
        r"""FROM tiny
ENV V=3.13.1 EMPTY=
ENV SHORT=${V%.*} MAJOR=${V%%.*} TAIL=${V#*.} DASHED=${V//./-}
ENV A=${NO:-fallback} B=${EMPTY:+set} C=${V:+"has $V"} D='$V' E=\$V F="a \"b\" \\c"
ENV V=new OLD=$V
ENV LEGACY one two  three
WORKDIR /v/${SHORT}
""",
        shows="SHORT=3.13",
    ),
    "path": Case(
        "FROM tiny\nENV PATH=/opt/bin:$PATH HOME=/elsewhere LANG=C\nCOPY src/run /opt/bin/mine\nRUN mine\n",
        TREE,
        shows="HOME=/elsewhere",
    ),
    "user-by-name": Case("FROM tiny\nUSER app\nWORKDIR /made/for/app\nRUN id >/tmp/who\n", shows="50(staff)"),
    "user-and-group": Case("FROM tiny\nUSER app:staff\nRUN touch /tmp/mine\n", shows="gid=50(staff)"),
    "user-without-account": Case("FROM tiny\nUSER 4242\nRUN touch /tmp/mine\n", shows="uid=4242 gid=0"),
    "workdirs": Case(
        "FROM ghcr.io/acme/service:1.2\nWORKDIR a\nWORKDIR ../b/./c\nRUN pwd >here", shows="/srv/b/c/here"
    ),
    "deletions": Case(
        """FROM ghcr.io/acme/service:1.2
USER root
RUN mkdir -p /d/sub /e && touch /d/sub/x /e/y /f
RUN rm -r /srv /d /f /bin/wget && mkdir /d /f && touch /d/new && mv /e /moved && ln -s /d /srv
""",
        shows="/moved/y",
    ),
    "special-files": Case(
        """FROM tiny
RUN mkdir /s && cd /s && mkfifo pipe && mknod null c 1 3 && echo x >one && ln one two && chmod 6711 one \\
 && mkdir -m 1777 sticky && dd if=/dev/zero of=sparse bs=1 count=1 seek=3000000 && touch "$(printf %0200d 1)"
""",
        shows="/s/two regular file 6711",
    ),
    "onbuild": Case("FROM acme/onbuild\nRUN cp /triggered /after\n", {"note": "n\n"}, shows="/after"),
    "metadata": Case(
        """FROM tiny
LABEL a=b
EXPOSE 80/tcp
STOPSIGNAL SIGINT
RUN mkdir /data && echo seed >/data/seed
HEALTHCHECK CMD false
ENTRYPOINT ["/bin/false"]
CMD ["never", "run"]
""",
        shows="/data/seed",
    ),
    "as-typed": Case(
        "\ufeff# escape=`\r\n\r\nfrom --platform=linux/amd64 tiny as Last\r\n  run echo one `\r\n# a comment\r\n\r\n"
        "\ttwo >/typed \r\nEnv WINDOWS=c:\\dir",
        shows="WINDOWS=c:\\dir",
    ),
}

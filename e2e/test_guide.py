"""docs/guide.md is true: its commands run, in one shell, and print what it shows.

The guide may have three kinds of code block:

    sh       install commands, which are not run, and must be a block of docs/install.md too
    python   a file, whose first line is a comment with its name
    console  commands after "$ ", each followed by all that it prints
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"

ID = re.compile(r"\b[a-z2-7]{20}\b")
TIME = re.compile(r"\b\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?\b")


@dataclass
class Step:
    command: str
    output: str


def code_blocks(markdown: str) -> list[tuple[str, str]]:
    """The language and the text of each block."""
    blocks = re.findall(r"^```(.*)\n((?:.*\n)*?)```$", markdown, re.MULTILINE)
    assert len(re.findall("```|~~~", markdown)) == 2 * len(blocks), "a block is indented, unclosed or fenced by tildes"
    return blocks


def steps_of(markdown: str) -> list[Step]:
    """What a reader does, in order. Saving a file is a command too."""
    steps = []
    for language, text in code_blocks(markdown):
        if language == "python":
            name = re.match(r"# (\w+\.py)\n", text)
            assert name, f"a Python block must begin with its file's name:\n{text}"
            assert f"\n$ python3 {name[1]}\n" in markdown, f"no command runs {name[1]}"
            steps.append(Step(f"cat >{name[1]} <<'END_OF_FILE'\n{text}END_OF_FILE", ""))
        elif language == "console":
            before, *commands = re.split(r"^\$ ", text, flags=re.MULTILINE)
            assert not before, f"a console block must begin with a command:\n{text}"
            steps += [Step(*command.split("\n", 1)) for command in commands]
        else:
            assert language == "sh", f"nothing checks a block of the language {language!r}"
    return steps


def transcript(steps: list[Step]) -> str:
    return "".join(f"$ {step.command}\n{step.output}" for step in steps)


def without_ids_and_times(text: str) -> str:
    """IDs are numbered as they first appear, so that showing the wrong sandbox is still a difference."""
    numbers: dict[str, int] = {}
    text = ID.sub(lambda found: f"<ID {numbers.setdefault(found[0], len(numbers) + 1)}>", text)
    return TIME.sub("<TIME>", text)


def follow(steps: list[Step], folder: Path, env: dict[str, str]) -> list[Step]:
    """Run the commands in one shell, up to the first that fails. Returns them with what they printed."""
    script = "set -euo pipefail\n" + "".join(f"printf '\\0'\n{step.command}\n" for step in steps)
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        # As after the guide's install, python3 is the one that has the SDK.
        env=env | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        check=False,
    )
    outputs = done.stdout.split("\0")[1:]
    followed = [Step(step.command, output) for step, output in zip(steps, outputs, strict=False)]
    if done.returncode != 0:
        pytest.fail(f"the last of these exited with {done.returncode}:\n{transcript(followed) or done.stdout}")
    return followed


@pytest.fixture
def guide() -> str:
    return (DOCS / "guide.md").read_text()


def test_the_guides_commands_print_what_it_shows(server, guide, tmp_path):
    shown = steps_of(guide)
    assert shown
    printed = transcript(follow(shown, tmp_path, server.env))
    print(printed)  # pytest shows this after a failure, ready to be pasted into the guide
    assert without_ids_and_times(printed) == without_ids_and_times(transcript(shown))
    assert server.listed() == {}
    assert server.request("GET", "/snapshots").body == []


def test_the_guide_installs_as_the_page_on_installing_does(guide):
    (section,) = (part for part in guide.split("\n## ") if part.startswith("Install\n"))
    not_run = [block for block in code_blocks(guide) if block[0] == "sh"]
    assert not_run
    assert not_run == code_blocks(section), "the section Install has all the sh blocks, and no others"
    for block in not_run:
        assert block in code_blocks((DOCS / "install.md").read_text())

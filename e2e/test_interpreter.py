"""The code interpreter, through its SDK. make test-interpreter runs this."""

import base64
import threading

import pytest
from building import build, delete_templates
from e2b import Template
from e2b.exceptions import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from harness import PATIENCE, fork

pytestmark = pytest.mark.interpreter

SAY = {
    "python": "import os; print(os.environ.get('{}', ''))",
    "javascript": "console.log(process.env.{} ?? '')",
    "bash": "echo ${}",
}
DRAW = {
    "python": "import random, numpy; print(random.random(), numpy.random.rand())",
    "javascript": "console.log(Math.random())",
    "bash": "echo $RANDOM$RANDOM",
}
SPIN = {"python": "while True: pass", "javascript": "while (true);", "bash": "while :; do sleep 1; done"}


@pytest.fixture
def sandbox(server):
    return Sandbox.create(timeout=3600, envs={"WORD": "it's $(here)"}, **server.options)


def said(sandbox, code, **options):
    execution = sandbox.run_code(code, timeout=PATIENCE, **options)
    assert execution.error is None
    return "".join(execution.logs.stdout).strip()


def test_rich_results_and_errors(sandbox):
    plot = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()")
    assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG")
    (frame,) = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2], 'b': ['x', None]})").results
    assert "<table" in frame.html
    assert (frame.data, frame.is_main_result) == ({"a": [1, 2], "b": ["x", None]}, True)
    assert sandbox.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    failed = sandbox.run_code("import sys; print('before', file=sys.stderr); 1 / 0")
    assert (failed.error.name, failed.logs.stderr, failed.execution_count) == ("ZeroDivisionError", ["before\n"], 4)
    assert "1 / 0" in failed.error.traceback
    assert sandbox.run_code("import os; os._exit(1)").error.name == "KernelDied"
    assert said(sandbox, SAY["python"].format("WORD")) == "it's $(here)"


def test_output_arrives_while_the_cell_runs(sandbox):
    code = "import os, time; print('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)"
    assert said(sandbox, code, on_stdout=lambda _: sandbox.files.write("go", "")) == "waiting"


def test_javascript_and_bash_keep_their_state(sandbox):
    sandbox.run_code("import { join } from 'path'\nconst x = await Promise.resolve(20)", language="js")
    assert sandbox.run_code("const x = 21; [x * 2, join('a', 'b')]", language="js").text == "[ 42, 'a/b' ]"
    assert sandbox.run_code("null.x", language="js").error.name == "TypeError"
    sandbox.run_code("cd /tmp; declare n=2; f() { echo $((n * 21)); }", language="bash")
    assert said(sandbox, "pwd; f", language="bash") == "/tmp\n42"
    assert sandbox.run_code("false", language="bash").error.value == "1"
    assert sandbox.run_code("exit 3", language="bash").error.name == "KernelDied"
    assert said(sandbox, "echo $WORD", language="bash") == "it's $(here)"
    with pytest.raises(SandboxException, match="no kernel for 'cobol'"):
        sandbox.run_code("x", language="cobol")


@pytest.mark.parametrize("language", SAY)
def test_variables_and_interrupts(sandbox, language):
    word, other = SAY[language].format("WORD"), SAY[language].format("OTHER")
    assert said(sandbox, f"{word}\n{other}", language=language, envs={"WORD": "once", "OTHER": "too"}) == "once\ntoo"
    assert said(sandbox, f"{word}\n{other}", language=language) == "it's $(here)"
    said(sandbox, "kept=7", language=language)
    with pytest.raises(TimeoutException):
        sandbox.run_code(SPIN[language], language=language, timeout=3)
    show = {"python": "print(kept)", "javascript": "console.log(kept)", "bash": "echo $kept"}
    assert said(sandbox, show[language], language=language) == "7"


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp", request_timeout=PATIENCE)
    assert said(sandbox, "import os; print(os.getcwd())", context=context) == "/tmp"
    said(sandbox, "x = b'x' * (100 << 20)", context=context)  # which makes the kernel slow to die
    assert sandbox.run_code("x").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert context.id in [c.id for c in sandbox.list_code_contexts()]
    removal = threading.Timer(0, sandbox.remove_code_context, [context])
    spinning = sandbox.run_code(
        "print(flush=True)\nwhile 1: pass", context=context, on_stdout=lambda _: removal.start()
    )
    removal.join()
    assert spinning.error.name == "KernelDied"
    assert context.id not in [c.id for c in sandbox.list_code_contexts()]


def test_state_survives_a_pause_and_parts_in_forks(server, sandbox):
    def draws(*sandboxes):
        return [
            n for s in sandboxes for language, code in DRAW.items() for n in said(s, code, language=language).split()
        ]

    sandbox.run_code("x = 41")
    drawn = draws(sandbox, Sandbox.create(**server.options))
    sandbox.pause()
    sandbox.connect()
    children = fork(sandbox, 2)
    assert [child.run_code(f"x += {n}; x").text for n, child in enumerate(children, 1)] == ["42", "43"]
    assert sandbox.run_code("x").text == "41"
    drawn += draws(sandbox, *children)
    assert len(set(drawn)) == len(drawn) == 20


def test_running_code_needs_the_token(server, sandbox):
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for path in ("/execute", "//execute", "/%65xecute"):
        assert server.request("POST", path, {"code": "1"}, routing).status == 401


def test_a_template_built_on_it(server):
    build(Template().from_template("code-interpreter-v1").run_cmd("echo 'answer = 42' >added.py"), "analysis")
    assert Sandbox.create("analysis", **server.options).run_code("import added; added.answer").text == "42"
    delete_templates(server)

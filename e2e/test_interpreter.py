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


def chart_of(sandbox, code):
    execution = sandbox.run_code(f"import matplotlib.pyplot as plt, pandas\n{code}\nplt.show()", timeout=PATIENCE)
    assert execution.error is None
    (figure,) = execution.results
    assert figure.png
    return figure.chart


def test_charts_of_lines_and_dots(sandbox):
    line = chart_of(
        sandbox,
        "plt.plot(['a', 'b'], [10, float('nan')], label='rate'); plt.axhline(5); plt.yscale('log')\n"
        "plt.title('Rates'); plt.ylabel('Speed (m/s)')",
    )
    assert (line.type, line.title, line.x_label, line.y_unit) == ("line", "Rates", None, "m/s")
    assert (line.x_scale, line.x_tick_labels, line.y_scale) == ("categorical", ["a", "b"], "log")
    assert [(e.label, e.points) for e in line.elements] == [("rate", [("a", 10), ("b", None)])]

    # pandas plots the first by periods, and the second by dates.
    for days in ["2024-01-01", "2024-01-02", "2024-01-03"], ["2024-01-01", "2024-01-05", "2024-03-01"]:
        series = chart_of(sandbox, f"pandas.Series([1, 2, 3], pandas.to_datetime({days})).plot()")
        assert series.x_scale == "datetime"
        assert [x[:10] for x, _ in series.elements[0].points] == days

    dots = chart_of(
        sandbox, "plt.colorbar(plt.scatter([1, 2], [3, 4], c=[0, 1])); plt.errorbar([1], [2], 1, capsize=2)"
    )
    assert (dots.type, [e.points for e in dots.elements]) == ("scatter", [[(1, 3), (2, 4)], [(1, 2)]])


def test_charts_of_bars_pies_and_boxes(sandbox):
    for kind, caption in ("bar", "ylabel"), ("barh", "xlabel"):
        frame = "pandas.DataFrame({'old': [1, 1], 'new': [3, -4]}, ['u', 'v'])"
        bars = chart_of(sandbox, f"{frame}.plot.{kind}(); plt.{caption}('Mass [kg]')")
        assert (bars.type, bars.y_unit) == ("bar", "kg")
        expected = [("old", "u", 1), ("old", "v", 1), ("new", "u", 3), ("new", "v", -4)]
        assert [(e.group, e.label, e.value) for e in bars.elements] == expected
    histogram = chart_of(sandbox, "plt.hist([1, 2, 2, 3], bins=2)")
    assert [(e.label, e.value) for e in histogram.elements] == [("1.5", 1), ("2.5", 3)]

    pie = chart_of(sandbox, "plt.pie([9, 1], labels=['most', 'rest'], shadow=True)")
    assert [(e.label, e.angle, e.radius) for e in pie.elements] == [("most", 324, 1), ("rest", 36, 1)]

    for style in "patch_artist=True", "vert=False, notch=True, showmeans=True", "showcaps=False":
        boxes = chart_of(sandbox, f"plt.boxplot([[1, 2, 3, 4, 50], [5, 5]], labels=['wide', 'flat'], {style})")
        figures = [(e.label, e.min, e.first_quartile, e.median, e.third_quartile, e.max) for e in boxes.elements]
        assert figures == [("wide", 1, 2, 3, 4, 4), ("flat", 5, 5, 5, 5, 5)]
        assert [e.outliers for e in boxes.elements] == [[50], []]


def test_figures_with_several_charts_or_none(sandbox):
    both = chart_of(sandbox, "f, (a, b) = plt.subplots(2); f.suptitle('Both'); a.plot([1, 2]); b.imshow([[1]])")
    assert (both.type, both.title, [e.type for e in both.elements]) == ("superchart", "Both", ["line", "unknown"])
    assert chart_of(sandbox, "plt.plot(range(100_001))") is None
    # No date is this late, but matplotlib draws the line all the same.
    assert chart_of(sandbox, "plt.plot([0, 1e9], [0, 1]); plt.xlim(0, 9); plt.gca().xaxis_date()") is None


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

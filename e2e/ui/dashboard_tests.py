"""The dashboard in a real browser, on real sandboxes. make test-ui runs this."""

import json
import os
import re
import subprocess
import tarfile
import time
from pathlib import Path

from e2b import Template
from harness import Server, eventually, fork, own_server, sh, spawn
from playwright.sync_api import expect

HTML = "<img src=x onerror=alert(1)>"


def on_the_host(server):
    return Server({name: value for name, value in server.env.items() if not name.startswith("E2B_")})


def with_key(server, key):
    return Server(server.env | {"E2B_API_KEY": key})


def test_a_run_is_watched_and_two_attempts_are_compared(server, ui):
    ui.shows("pip install e2b")
    source = server.create(metadata={"note": HTML})
    expect(ui.row(source.sandbox_id)).to_contain_text(HTML)
    ui.check_access()
    good, bad = fork(source, 2)
    sh(good, f"echo '{HTML}' | tee '{HTML}'")
    bad.files.write("answer", "wrong\n")
    server.cli("label", good.sandbox_id, "reward=1")
    server.cli("label", bad.sandbox_id, "reward=0")
    source.kill()

    ui.link("Tree").first.click()
    expect(ui.node(f"{source.sandbox_id}, ended")).to_be_visible()
    ui.node(bad.sandbox_id).filter(has_text="reward=0").click()
    ui.node(good.sandbox_id).filter(has_text="reward=1").click()
    ui.page.reload()
    for text in ("write answer", f"$ echo '{HTML}'", "deleted/home/user/answer", f"+{HTML}"):
        ui.shows(text)
    expect(ui.page.locator("img")).to_have_count(0)
    ui.check_access()


def test_the_list_searches_and_acts_on_a_selection(server, ui):
    def states():
        return sorted(listed["state"] for listed in server.listed().values())

    ui.button("New sandbox").click()
    ui.check_access()
    ui.page.get_by_label("Template, snapshot or image").fill("missing")
    ui.button("Create").click()
    expect(ui.page.get_by_role("alert")).to_contain_text("not found")
    ui.answer("Create", template="base", labels="role=source")
    (source,) = server.listed()
    expect(ui.page).to_have_url(f"{ui.base}/sandboxes/{source}")
    ui.button("Snapshot").click()
    ui.answer("Snapshot")
    server.cli("exec", "-n", source, "touch", "later")
    ui.button("Roll back").click()
    ui.answer("Roll back")
    assert server.run("exec", "-n", source, "ls", "later").returncode == 2
    ui.button("Fork").click()
    ui.answer("Fork", count=2, labels="role=a&b")

    ui.link("Sandboxes").click()
    ui.page.get_by_role("searchbox", name="Search").fill("role=a&b")
    expect(ui.row("base")).to_have_count(2)
    ui.page.get_by_label("Select all").check()
    ui.button("Pause").click()
    expect(ui.row("paused")).to_have_count(2)
    assert states() == ["paused", "paused", "running"]
    ui.button("Resume").click()
    ui.answer("Resume")
    ui.button("Kill").click()
    ui.button("Cancel").click()
    assert states() == ["running"] * 3
    ui.button("Kill").click()
    ui.answer("Kill")
    ui.shows("No sandbox matches")
    assert list(server.listed()) == [source]
    ui.open("/sandboxes?state=paused")
    ui.shows("No sandbox matches")
    ui.open(f"/sandboxes?template=base&search={source[:6]}")
    expect(ui.row(source)).to_be_visible()


def test_the_tree_is_walked_folded_and_panned(server, sandbox, ui):
    snapshot = server.cli("snapshot", "create", sandbox.sandbox_id)
    child = server.cli("run", snapshot)
    ui.open(f"/tree?of={sandbox.sandbox_id}")
    expect(ui.node(child)).to_have_attribute("aria-level", "3")
    tree = ui.page.get_by_role("tree")
    for key in ("ArrowRight", "ArrowLeft"):
        tree.press(key)
    expect(ui.node(child)).to_have_count(0)
    for key in ("Enter", "ArrowRight", "ArrowDown", "Enter"):
        tree.press(key)
    ui.shows(f"From {snapshot} to {child}")
    ui.shows("No file differs")
    before, box = ui.node(child).bounding_box(), tree.bounding_box()
    ui.page.mouse.move(box["x"] + 20, box["y"] + 20)
    ui.page.mouse.down()
    ui.page.mouse.move(box["x"] + 20, box["y"] + 70)
    ui.page.mouse.up()
    assert round(ui.node(child).bounding_box()["y"] - before["y"]) == 50


def test_one_sandbox_is_looked_into_and_a_paused_one_is_not_woken(server, ui, tmp_path):
    def downloaded(button):
        with ui.page.expect_download() as download:
            ui.button(button).click()
        return download.value.path()

    sandbox = server.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    name = sandbox.sandbox_id
    ui.open(f"/sandboxes/{name}/terminal")
    ui.button("Open a shell").click()
    ui.shows("user@")
    ui.page.keyboard.type("echo é$((6 * 7)) | tee typed\n")
    ui.shows("é42")
    ui.check_access()

    ui.link("Files").click()
    eventually(lambda: sandbox.commands.list() == [], "the shell has ended")
    assert downloaded("Download typed").read_text() == "é42\n"
    (tmp_path / HTML).write_text("uploaded")
    ui.page.get_by_label("Upload").set_input_files(tmp_path / HTML)
    expect(ui.row(HTML)).to_be_visible()
    assert sandbox.files.read(HTML) == "uploaded"
    ui.check_access()
    ui.button("Up").click()
    ui.button("user/").click()
    expect(ui.row("typed")).to_be_visible()
    for tab, text in {"Charts": "peak", "Logs": "started", "Changes": "/home/user/typed", "History": "é42"}.items():
        ui.link(tab).click()
        ui.shows(text)
        ui.check_access()

    sandbox.pause()
    for tab in ("History", "Changes", "Terminal", "Charts", "Ports", "Logs", "Files"):
        ui.open(f"/sandboxes/{name}/{tab.lower()}")
        ui.shows("paused")
        expect(ui.page.get_by_text("Loading…")).to_have_count(0)
    with tarfile.open(downloaded("Download as a tar")) as archive:
        assert "typed" in archive.getnames()
    assert server.listed()[name]["state"] == "paused"
    sandbox.kill()
    ui.shows("killed")


def test_a_page_of_a_guest_has_neither_the_origin_nor_the_session(server, sandbox, ui):
    thief = """<body><script>let found
    try { found = localStorage.getItem('agentenv.session') } catch { found = 'refused' }
    document.body.append(`${origin} ${found}`)</script>"""
    sandbox.files.write("index.html", thief)
    spawn(sandbox, "python3 -m http.server 8123")
    sh(sandbox, "until curl -s localhost:8123; do sleep 0.2; done")
    ui.open(f"/sandboxes/{sandbox.sandbox_id}/ports")
    expect(ui.page.get_by_role("row")).to_have_count(2)
    with ui.context.expect_page() as opened:
        ui.page.get_by_role("link", name="8123-").click()
    expect(opened.value.locator("body")).to_have_text(re.compile(r"^http://8123-\w+\.localhost:\d+ null$"))
    assert opened.value.evaluate("opener") is None
    opened.value.goto(sandbox.download_url("index.html"))
    assert opened.value.url.startswith(server.env["E2B_API_URL"])
    expect(opened.value.locator("body")).to_have_text("null refused")
    assert ui.context.cookies() == []


def test_builds_volumes_and_secrets(server, ui):
    recipe = Template().from_template("base").run_cmd(f"echo '{HTML}' | rev; sleep 600")
    Template.build_in_background(recipe, "slow", memory_mb=512, **server.options)
    ui.open("/templates")
    expect(ui.row("shared/base")).to_be_visible()
    ui.check_access()
    ui.link("slow").click()
    ui.shows(HTML[::-1])
    ui.check_access()
    ui.button("Stop").click()
    ui.answer("Stop")
    expect(ui.page.locator(".badge")).to_have_text("error")

    for page, noun, fields, (change, changed), shown in (
        ("Volumes", "volume", {"size": 64}, ("Resize", {"size": 128}), "of 128 MiB"),
        ("Secrets", "secret", {"value": "hunter2"}, ("Replace", {"value": "hunter3"}), "}2"),
    ):
        ui.link(page).click()
        ui.shows("There is none")
        ui.button(f"New {noun}").click()
        ui.answer("Create", name="mine", **fields)
        ui.button(change).click()
        ui.answer(change, **changed)
        ui.shows(shown)
        assert "hunter" not in ui.page.content()
        ui.check_access()
        ui.button("Delete").click()
        ui.answer("Delete")
        ui.shows("There is none")


def test_an_admin_manages_a_team_that_sees_only_its_own(server, sandbox, visit):
    link = on_the_host(server).cli("ui")
    admin = visit(link)
    admin.link("Host").click()
    expect(admin.row("create")).to_contain_text("≤")
    admin.shows("Image cache")
    admin.check_access()
    again = visit(link)
    again.shows("it works once")
    again.check_access()

    admin.link("Teams").click()
    admin.button("New team").click()
    admin.answer("Create", name="crimson")
    admin.button("Quota", admin.row("crimson")).click()
    admin.answer("Save", sandboxes=3)
    expect(admin.row("crimson")).to_contain_text("of 3")
    admin.button("Keys", admin.row("crimson")).click()
    admin.button("New key").click()
    admin.button("Create").click()
    key = admin.page.get_by_role("dialog").locator("pre").inner_text()
    admin.answer("Close")
    admin.check_access()

    again.page.get_by_label("API key").fill(key)
    again.button("Sign in").click()
    again.shows("There are no sandboxes yet")
    assert key not in json.dumps(again.context.storage_state())
    expect(again.link("Host")).to_have_count(0)
    name = sandbox.sandbox_id
    for path, text in {
        f"/sandboxes/{name}": "not found",
        f"/tree?of={name}": "Nothing is known",
        "/host": "admin key",
    }.items():
        again.open(path)
        again.shows(text)
    admin.button("Revoke").click()
    admin.answer("Revoke")
    expect(again.button("Sign in")).to_be_visible()

    admin.button("Delete", admin.row("crimson")).click()
    admin.answer("Delete", name="crimson")
    expect(admin.row("crimson")).to_have_count(0)
    admin.button("Sign out").click()
    expect(admin.button("Sign in")).to_be_visible()


def test_a_read_only_key_can_only_look(server, sandbox, visit):
    ui = visit(with_key(server, on_the_host(server).cli("key", "create", "--role", "read-only")).cli("ui"))
    ui.link(sandbox.sandbox_id).click()
    ui.link("Terminal").click()
    ui.shows("cannot look inside")
    expect(ui.button("Kill")).to_have_count(0)


def test_ten_thousand_records_take_few_requests_and_a_restart_is_outlasted(visit):
    crowd = Path(__file__).parents[2] / ".tools/bin/crowd"
    with own_server() as server:
        root = server.cli("run")
        server.cli("pause", root)
        ui = visit(server.cli("ui"))
        expect(ui.row(root)).to_be_visible()
        server.stop()
        subprocess.run([crowd, server.data_dir / "records.db", root], check=True)
        server.start()
        expect(ui.row("paused")).to_have_count(100)

        requests = []
        ui.page.on("request", lambda request: requests.append(request.url))
        for path, part, count in (
            ("/sandboxes", "tbody tr", 100),
            ("/sandboxes?search=run%3D0+reward%3D1", "tbody tr", 90),
            (f"/tree?of={root}", "[role=treeitem]", 1000),
            (f"/sandboxes/{root}", ".tabs", 1),
            ("/templates", "tbody tr", 1),
            ("/teams", "tbody tr", 1),
        ):
            requests.clear()
            began = time.monotonic()
            ui.page.goto(ui.base + path)
            ui.page.wait_for_function("([part, n]) => document.querySelectorAll(part).length === n", arg=[part, count])
            took = time.monotonic() - began
            print(f"{path[:40]}: {took:.2f} s, {len(set(requests))} URLs, load {os.getloadavg()[0]:.1f}")
            assert len(set(requests)) <= 8
        ui.open("/sandboxes")
        first = ui.page.locator("tbody a").first.inner_text()
        ui.button("Older").click()
        expect(ui.row("paused")).to_have_count(100)
        expect(ui.row(first)).to_have_count(0)


def test_a_page_says_when_the_server_is_away_and_recovers_by_itself(server, ui):
    ui.shows("no sandboxes yet")
    ui.context.set_offline(True)
    expect(ui.page.get_by_role("alert")).to_contain_text("does not answer")
    server.crash()
    name = server.cli("run")
    ui.context.set_offline(False)
    expect(ui.row(name)).to_be_visible()
    expect(ui.page.get_by_role("alert")).to_have_count(0)

import os
import shutil
import time
from pathlib import Path

import pytest
from harness import PATIENCE
from playwright.sync_api import expect, sync_playwright

AXE = Path(__file__).parents[2] / "internal/dashboard/web/node_modules/axe-core/axe.min.js"
expect.set_options(timeout=1000 * PATIENCE // 2)


class Dashboard:
    """One browser window, at the size of a small laptop."""

    def __init__(self, browser, link):
        self.context = browser.new_context(viewport={"width": 1280, "height": 720})
        self.context.set_default_timeout(1000 * PATIENCE // 2)
        self.page, self.base, self.faults = self.context.new_page(), link.partition("/#")[0], []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.faults.append("a script has run"), dialog.dismiss()))
        self.page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))
        self.page.goto(link)

    def open(self, path):
        expect(self.button("Sign out")).to_be_visible()
        self.page.goto(self.base + path)

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def node(self, name):
        return self.page.get_by_role("treeitem", name=name)

    def shows(self, text):
        expect(self.page.get_by_role("main")).to_contain_text(text)

    def answer(self, action, **fields):
        """Fill in the dialog, and wait for it to close."""
        dialog = self.page.get_by_role("dialog")
        for name, value in fields.items():
            dialog.locator(f"[name={name}]").fill(str(value))
        self.button(action, dialog).click()
        expect(dialog).to_be_hidden()

    def check_access(self):
        """In light and in dark, axe finds nothing serious, and nothing needs scrolling sideways."""
        expect(self.page.get_by_text("Loading…")).to_have_count(0)
        self.page.evaluate(AXE.read_text())
        for scheme in ("dark", "light"):
            self.page.emulate_media(color_scheme=scheme)
            found = self.page.evaluate("axe.run({preload: false})")["violations"]
            serious = [it for it in found if it["impact"] in ("serious", "critical")]
            assert [(it["id"], it["nodes"][0]["html"], it["nodes"][0]["failureSummary"]) for it in serious] == []
        if folder := os.environ.get("UI_SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{time.time_ns()}.png")
        assert self.page.evaluate("document.documentElement.scrollWidth") <= 1280


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    opened = []

    def open_link(link):
        opened.append(Dashboard(browser, link))
        return opened[-1]

    yield open_link
    for window in opened:
        window.context.close()
        assert window.faults == []


@pytest.fixture
def ui(server, visit):
    return visit(server.cli("ui"))

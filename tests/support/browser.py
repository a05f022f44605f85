"""The system's Chromium, headless, kept off the network."""

import contextlib
import shutil

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_MS = 60_000

_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        with contextlib.closing(browser):
            yield browser


class Tab:
    """Moorage's page in one tab. It notes every request, and all that goes wrong."""

    def __init__(self, page, base, token):
        self.page, self.base, self.token = page, base, token
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog")
        self.faults, self.requests = [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        page.on("console", lambda said: "Policy" in said.text and self.faults.append(said.text))
        page.on("request", lambda sent: self.requests.append((sent.method, sent.url)))

    def open(self, address="", heading=None):
        """The first time, it signs in as the demo's link does."""
        if self.page.url == "about:blank":
            self.page.goto(f"{self.base}/ui#token={self.token}")
            expect(self.page.get_by_role("button", name="Sign out")).to_be_visible()
        self.page.goto(f"{self.base}/ui#/{address}")
        if heading:
            self.shows(heading)
        return self.main

    def shows(self, heading):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(heading)
        expect(self.page.locator(".loading")).to_have_count(0)

    def press(self, name, within=None):
        (within or self.page).get_by_role("button", name=name).click()

    def search(self, text):
        self.page.keyboard.press("/")
        self.page.keyboard.insert_text(text)
        self.page.keyboard.press("Enter")

    def check_access(self):
        """Every rule of axe-core, and no sideways scrolling."""
        found = Axe().run(self.page).response["violations"]
        said = [(rule["id"], node["html"][:200]) for rule in found for node in rule["nodes"][:3]]
        assert said == [], self.page.url
        overflow = "(each) => each.scrollWidth - each.clientWidth"
        for each in self.page.locator("html, dialog[open] .content").all():
            assert each.evaluate(overflow) == 0, self.page.url

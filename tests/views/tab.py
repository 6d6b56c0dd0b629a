"""One browser tab, driven as a person would drive it."""

import re
from urllib.parse import urlsplit

from playwright.sync_api import Error, expect

from tests.support import wait_until
from tests.views.harness import TOKEN

expect.set_options(timeout=60_000)

_OFFLINE = re.compile(
    "WebSocket|ERR_CONNECTION|ERR_INTERNET|[Ff]ailed to connect|[Ll]ost websocket|not connected"
)

# A plot is given by its id or its name. The browser keeps a replaced one for a while.
_FIND_PLOT = """
    const plot = [...Bokeh.documents[0].all_models].findLast((m) => [m.id, m.name].includes(name))
"""
_PLOT_DATA = """
    const plain = (x) => typeof x == "object" ? Array.from(x, plain) : x
    const columns = (data) => Object.entries(data).map(([key, x]) => [key, plain(x)])
    return plot.renderers.map((r) => Object.fromEntries(columns(r.data_source.data)))
"""
_PLOT_POINT = """
    const view = Bokeh.index.find_one(plot)
    view.el.scrollIntoView({block: "nearest"})
    const box = view.canvas_view.el.getBoundingClientRect()
    return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)]
"""


def _is_a_problem(message):
    """A page that has lost its server asks for Bokeh's script until that is back."""
    is_a_retry = "net::ERR_" in message.text and "bokeh.min.js" in message.location["url"]
    return message.type == "error" and not is_a_retry


class Tab:
    def __init__(self, browser, url, password=None, status="Running", **options):
        context = browser.new_context(viewport={"width": 1280, "height": 720}, **options)
        if urlsplit(url).hostname == "127.0.0.1" and "token=" not in url:
            cookie = {"name": "workbench-token-", "value": TOKEN}
            context.add_cookies([cookie | {"domain": "127.0.0.1", "path": "/"}])
        self.page = page = context.new_page()
        page.set_default_timeout(45_000)
        self.problems = []
        home = urlsplit(url).netloc
        page.on("console", lambda m: _is_a_problem(m) and self.problems.append(m.text))
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on(
            "request",
            lambda r: urlsplit(r.url).netloc not in (home, "") and self.problems.append(r.url),
        )
        page.goto(url)
        if password:
            page.locator("[name=username]").fill("student")
            page.locator("[name=password]").fill(password)
            page.keyboard.press("Enter")
        self.status = page.locator(".status:visible")
        self.verdict = page.locator(".verdict:visible").last
        if status:
            self.wait_for(status)

    def reload(self, status=None):
        """Loads the address bar's link again, also after a restart of the server."""
        try:
            self.page.reload()
        except Error as error:  # After a restart, the page's own reload can cut ours short.
            if "ERR_ABORTED" not in error.message:
                raise
            self.page.reload()
        expect(self.page.get_by_role("tab").first).to_be_visible()
        self.forget_outage()
        if status:
            self.wait_for(status)

    def forget_outage(self):
        """A page cannot reach a server that is away, and Bokeh says so in the console."""
        self.problems[:] = [text for text in self.problems if not _OFFLINE.search(text)]

    def wait_for(self, status):
        expect(self.status).to_contain_text(re.compile(status))

    def sees(self, text):
        expect(
            self.page.get_by_text(re.compile(text)).locator("visible=true").first
        ).to_be_visible()

    def open(self, view, question):
        self.page.get_by_role("tab", name=view).click()
        self.sees(question)

    def press(self, button):
        self.page.get_by_role("button", name=re.compile(f"{button}$")).click()

    def control(self, label):
        labels = self.page.locator("label", has_text=re.compile(f"^{label}"))
        return self.page.locator(".MuiFormControl-root:visible", has=labels).first

    def type(self, label, text):
        field = self.control(label).locator("input, textarea").first
        field.fill(text)
        field.blur()

    def choose(self, label, option):
        self.control(label).get_by_role("combobox").click()
        self.page.get_by_role("menuitem", name=option).click()

    def choose_broken(self, fault):
        self.press("^Broken")
        self.sees(r"^− .*\s\+ ")
        self.choose("Sampler", fault)

    def choose_file(self, subject):
        self.press("^Your file")
        self.type("File", subject)

    def write(self, source):
        """Replaces the text in the kernel editor."""
        self.page.locator(".ace_editor:visible").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(source)

    def compile(self, source):
        self.write(source)
        self.press("Compile and run")

    def count(self):
        """Draws or steps so far."""
        found = re.search(r"· ([\d,]+) (draw|of)", self.status.inner_text())
        return int(found[1].replace(",", "")) if found else 0

    def draws_until_it_passes(self):
        """A slow machine draws less at a time, so only a failure or a standstill ends the wait."""
        while not (verdict := self.verdict.inner_text()).startswith("Pass."):
            assert not verdict.startswith("Fail"), verdict
            wait_until(lambda before=self.count(): self.count() != before)  # noqa: B008

    def data(self, plot):
        """What the browser holds for each of the plot's glyphs."""
        return self._ask(plot, _PLOT_DATA)

    def limits(self, plot, axis):
        return self._ask(plot, f"return [plot.{axis}_range.start, plot.{axis}_range.end]")

    def wait_for_plot(self, plot):
        wait_until(lambda: self._ask(plot, "return plot && Bokeh.index.find_one(plot)?.is_idle"))

    def wait_for_change(self, plot):
        before = str(self.data(plot))
        wait_until(lambda: str(self.data(plot)) != before)

    def click_plot(self, plot, x, y):
        self.page.mouse.click(*self._ask(plot, _PLOT_POINT, x, y))

    def drag_plot(self, plot, start, end):
        self.page.mouse.move(*self._ask(plot, _PLOT_POINT, *start))
        self.page.mouse.down()
        self.page.mouse.move(*self._ask(plot, _PLOT_POINT, *end), steps=4)
        self.page.mouse.up()

    def _ask(self, plot, code, x=None, y=None):
        return self.page.evaluate(f"([name, x, y]) => {{{_FIND_PLOT}{code}}}", [plot, x, y])

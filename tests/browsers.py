"""Chromium and Firefox, both driven with WebDriver BiDi. Neither can look up a host name.

A test that asks for the fixture `browser`, or `dark_browser` for a dark screen, runs in each that is installed.
Any script error, blocked content or request for anything but a local file fails the test.
"""

import base64
import json
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from websockets.sync.client import connect

_PATIENCE = 60  # seconds
_KEYS = {"Tab": 4, "Enter": 7, "Shift": 8, "Control": 9, "Escape": 12, "PageUp": 14, "PageDown": 15, "End": 16}
_KEYS |= {"Backspace": 3, "Home": 17, "ArrowLeft": 18, "ArrowUp": 19, "ArrowRight": 20, "ArrowDown": 21}


class Browser:
    """One tab. Elements are named by CSS selectors."""

    def __init__(self, name, socket, capabilities, downloads):
        self.name, self.faults, self._socket, self._sent, self._downloads = name, [], socket, 0, downloads
        self._send("session.new", capabilities={"alwaysMatch": capabilities})
        self._send("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])
        self._tab = self._send("browsingContext.create", type="tab")["context"]
        where = {"type": "allowed", "destinationFolder": str(downloads)}
        self._send("browser.setDownloadBehavior", downloadBehavior=where)
        watch = "() => addEventListener('securitypolicyviolation', (event) => console.error(event.violatedDirective))"
        self._send("script.addPreloadScript", functionDeclaration=watch, contexts=[self._tab])

    def open(self, address):
        """A path or a URL, loaded afresh even if only its fragment is new."""
        for url in ("about:blank", address if isinstance(address, str) else address.as_uri()):
            self._in_tab("browsingContext.navigate", url=url, wait="complete")

    def reload(self):
        self._in_tab("browsingContext.reload", wait="complete")

    def go(self, steps):
        """Back with -1, and forward with 1."""
        before = self.evaluate("location.href")
        self._in_tab("browsingContext.traverseHistory", delta=steps)
        self.wait_for(f"location.href !== {json.dumps(before)}")
        self.settle()

    def evaluate(self, expression):
        """The value of a JavaScript expression, or of its promise, as JSON carries it."""
        wrapped = f"(async () => JSON.stringify((await ({expression})) ?? null))()"
        answer = self._send("script.evaluate", expression=wrapped, target={"context": self._tab}, awaitPromise=True)
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    def each(self, selector, expression):
        """The value of an expression in `node`, for every element that matches."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => ({expression}))")

    def texts(self, selector):
        return self.each(selector, "node.innerText ?? node.textContent")

    def wait_for(self, expression):
        _wait(lambda: self.evaluate(f"Boolean({expression})"), expression)

    def settle(self):
        """Until fonts are loaded and the page is drawn."""
        frame = "new Promise(requestAnimationFrame)"
        self.evaluate(f"{frame}.then(() => document.fonts.ready).then(() => {frame})")

    def click(self, selector):
        """With the mouse, in the middle of the first match. Whatever covers that point gets the click."""
        x, y = self.evaluate(f"""((node) => {{
            node.scrollIntoView({{block: "center", inline: "nearest", behavior: "instant"}});
            const box = node.getClientRects()[0];
            return [box.x + box.width / 2, box.y + box.height / 2].map(Math.round);
        }})(document.querySelector({json.dumps(selector)}))""")
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def press(self, *keys):
        """One after another: "Tab", "Shift+Tab", "ArrowDown" or a character."""
        actions = []
        for key in keys:
            held = [chr(0xE000 + _KEYS[name]) if name in _KEYS else name for name in re.split(r"\+(?=.)", key)]
            actions += [{"type": "keyDown", "value": value} for value in held]
            actions += [{"type": "keyUp", "value": value} for value in reversed(held)]
        self._act("key", actions)

    def fill(self, selector, text):
        """Type over what a field holds."""
        self.click(selector)
        self.press("Control+a", *(text or ["Backspace"]))

    def choose(self, selector, value):
        """An option of a select."""
        change = "node.dispatchEvent(new Event('change', {bubbles: true}))"
        assert self.each(selector, f"node.value = {json.dumps(value)}, {change}, node.value") == [value]

    def download(self, selector):
        """Click, and return the name and the bytes of the file that is saved."""
        self.click(selector)

        def finished():
            files = list(self._downloads.iterdir())
            is_whole = len(files) == 1 and files[0].suffix not in (".part", ".crdownload") and files[0].stat().st_size
            return is_whole and not files[0].name.startswith(".") and files[0]

        path = _wait(finished, "a download")
        content = path.read_bytes()
        path.unlink()
        return path.name, content

    def resize(self, width, height=900):
        self._in_tab("browsingContext.setViewport", viewport={"width": width, "height": height})
        self.settle()

    def screenshot(self, whole_page=False):
        """As PNG."""
        self.settle()
        origin = "document" if whole_page else "viewport"
        return base64.b64decode(self._in_tab("browsingContext.captureScreenshot", origin=origin)["data"])

    def print(self):
        """As PDF, and without backgrounds, as the print dialog starts."""
        return base64.b64decode(self._in_tab("browsingContext.print")["data"])

    def _act(self, device, actions):
        self._in_tab("input.performActions", actions=[{"type": device, "id": device, "actions": actions}])
        self.settle()

    def _in_tab(self, method, **parameters):
        return self._send(method, context=self._tab, **parameters)

    def _send(self, method, **parameters):
        self._sent += 1
        self._socket.send(json.dumps({"id": self._sent, "method": method, "params": parameters}))
        while (message := json.loads(self._socket.recv(_PATIENCE))).get("id") != self._sent:
            self._note(message.get("params", {}))
        assert message["type"] == "success", f"{method}: {message['message']}"
        return message["result"]

    def _note(self, event):
        if event.get("source", event).get("context") != getattr(self, "_tab", ""):
            return
        if event.get("level") == "error":
            self.faults.append(event["text"])
        elif "request" in event and not re.match("file:|data:|blob:|about:", event["request"]["url"]):
            self.faults.append(event["request"]["url"])


def _wait(condition, what):
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return value


def _program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def _chromium(profile, dark):
    arguments = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND"]
    arguments += ["--remote-debugging-pipe", "--disable-smooth-scrolling", f"--user-data-dir={profile}"]
    arguments += [f"--blink-settings=preferredColorScheme={int(not dark)}"]
    options = {"binary": _program("chromium", "chromium-browser"), "args": arguments}
    return [_program("chromedriver"), "--port=0"], {"goog:chromeOptions": options}


def _firefox(profile, dark):
    settings = {"network.dns.disabled": True, "general.smoothScroll": False}
    settings["layout.css.prefers-color-scheme.content-override"] = int(not dark)
    lines = (f'user_pref("{key}", {json.dumps(value)});\n' for key, value in settings.items())
    (profile / "user.js").write_text("".join(lines))
    return [_program("firefox-esr", "firefox"), "--headless", "--profile", profile, "--remote-debugging-port=0"], {}


def _stop(process):
    family = [*process.children(recursive=True), process]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextmanager
def started(name, folder, dark=False):
    """The browser, "chromium" or "firefox", with its files in this folder."""
    profile, downloads, log = folder / "profile", folder / "downloads", folder / "log"
    for each in (profile, downloads):
        each.mkdir(parents=True)
    command, capabilities = {"chromium": _chromium, "firefox": _firefox}[name](profile, dark)
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        stack.callback(_stop, psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT))
        listening = re.compile(r"(?:successfully on port |listening on ws://127.0.0.1:)(\d+)\D")
        port = _wait(lambda: listening.search(log.read_text()), f"{name} to start. See {log}")[1]
        socket = stack.enter_context(
            connect(f"ws://127.0.0.1:{port}/session", max_size=None, proxy=None, ping_interval=None)
        )
        yield Browser(name, socket, capabilities, downloads)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.browser) for name in ("chromium", "firefox")]
)
def running_browsers(request, tmp_path_factory):
    """Starts the light or the dark one when a test first asks for it."""
    running = {}
    with ExitStack() as stack:

        def get(dark):
            if dark not in running:
                running[dark] = stack.enter_context(started(request.param, tmp_path_factory.mktemp("browser"), dark))
            return running[dark]

        yield get


def _watched(tab):
    tab.open("about:blank")
    tab.resize(1280)
    tab.faults.clear()
    yield tab
    tab.settle()
    assert tab.faults == []


@pytest.fixture
def browser(running_browsers):
    yield from _watched(running_browsers(dark=False))


@pytest.fixture
def dark_browser(running_browsers):
    yield from _watched(running_browsers(dark=True))

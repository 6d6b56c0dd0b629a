"""A real server process, and a real browser to visit it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import lives, wait_until

ROOT = Path(__file__).parents[2]
TOKEN = "the-tests-own-token"
QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP localhost 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
COMMANDS = {
    "workbench": ["workbench", "serve", "--port", "0"],
    "panel": ["panel", "serve", str(ROOT / "app.py"), "--address", "127.0.0.1", "--port", "0"],
}
COMMANDS["login"] = [*COMMANDS["panel"], "--basic-auth", "class", "--cookie-secret", "s" * 32]
COMMANDS["login"] += ["--basic-login-template", str(ROOT / "assets/page/login.html")]
COMMANDS["cramped"] = ["tests.views.cramped", "serve", "--port", "0"]
COMMANDS["class"] = [*COMMANDS["workbench"], "--password", "class"]


class Server:
    """A `Tab` at its `url` brings the token. At `guest_url` it is a local visitor without."""

    def __init__(self, command, folder, *options, token=TOKEN):
        self.runs, self._log = folder / "runs", folder / "server.log"
        self._folder, self._command = folder, [*COMMANDS[command], *options]
        self.variables = {"WORKBENCH_RUNS": str(self.runs), "CUDA_VISIBLE_DEVICES": ""}
        self.variables |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder), "WORKBENCH_TOKEN": token}
        self.variables["WORKBENCH_STATE"] = str(folder / "state")
        self.start()

    def start(self):
        """Starts the process. After a `stop`, it has the same port, token and folders again."""
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._command],
                cwd=self._folder,
                env=os.environ | self.variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        port, path = wait_until(self._announcement).groups()
        self._command[self._command.index("--port") + 1] = port
        self.url = f"http://127.0.0.1:{port}{path}"
        self.guest_url = self.url.replace("127.0.0.1", "localhost")

    def restart(self, how=signal.SIGTERM):
        """Open tabs lose their session: follow this with `Tab.reload`."""
        self.stop(how)
        self.start()

    def printed_link(self):
        return wait_until(lambda: re.search(r"http://\S+token=\S+", self._log.read_text()))[0]

    def _announcement(self):
        assert self.process.poll() is None, self._log.read_text()
        return re.search(r"http://\S+:(\d+)([^\s?]*)", self._log.read_text())

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(how)
            self.process.wait(60)
            wait_until(lambda: not any(map(lives, family)), seconds=20)
        self.check_log()

    def check_log(self):
        assert "Traceback" not in self._log.read_text(), self._log.read_text()


def launch_chromium(playwright):
    """None if there is none."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
    if not Path(path).exists():
        return None
    return playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)

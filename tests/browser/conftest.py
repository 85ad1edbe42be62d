"""A real JupyterLab on loopback, and the system's Chromium to drive it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from html import escape
from pathlib import Path

import pytest
from browser_lab import SLOW, Lab

ROOT = Path(__file__).resolve().parents[2]
TEMPLATE = (ROOT / "workbench" / "static" / "standalone.html").read_text()
LAPTOP = {"width": 1366, "height": 860}
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # A busy machine may take more than the usual second to complete a name.
    "@jupyterlab/completer-extension/manager": {"providerTimeout": SLOW},
    # Some tests need changes that are not saved, however long they take.
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
    # Every cell stays in the page, wherever the notebook is scrolled to.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@pytest.fixture(scope="session")
def chromium():
    names = ["chromium", "chromium-browser", "google-chrome"]
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH, or its path in CHROMIUM")
    return path


@pytest.fixture(scope="module")
def browser(chromium):
    # Not for the whole session: Playwright keeps an event loop running, which other tests would meet.
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=SLOW)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def context(browser):
    """It reaches nothing but loopback, and notes in `.outside` what else was asked for."""
    context = browser.new_context(viewport=LAPTOP, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(SLOW)
    context.outside = []

    def refuse(route):
        context.outside.append(route.request.url)
        route.abort()

    context.route(lambda url: url.startswith("http") and not url.startswith("http://127.0.0.1:"), refuse)
    yield context
    context.close()


@pytest.fixture
def draw(context):
    """Shows a report in the text/html rendering, which needs no server."""
    page = context.new_page()
    alarms = []
    page.on("dialog", lambda dialog: (alarms.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: alarms.append(error.stack))

    def draw(data, style=""):
        html = TEMPLATE.replace("__REPORT__", escape(json.dumps(data)))
        page.set_content(f"<!doctype html><body style='{style}'>{html}")
        return page.locator(".tw-root")

    yield draw
    page.close()
    assert alarms == [] and context.outside == []


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    """JupyterLab with the extension of this checkout and nothing of the user's. Gives its folder, URL and token."""
    home = tmp_path_factory.mktemp("jupyter")
    folder, runtime, extensions = home / "notebooks", home / "runtime", home / "data" / "labextensions"
    folder.mkdir()
    shutil.copytree(ROOT / "extension" / "labextension", extensions / "tile-workbench")
    for name, values in SETTINGS.items():
        path = home / "config" / "lab" / "user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    environment = {
        **os.environ,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_PATH": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_TOKEN": secrets.token_hex(16),
        "IPYTHONDIR": str(home / "ipython"),
        "PYTHONPATH": str(ROOT),
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly"]
    log = home / "server.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *options]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + SLOW / 1000
        while "is running at" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        info = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        yield folder, f"http://127.0.0.1:{info['port']}", environment["JUPYTER_TOKEN"]
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()  # Jupyter's server now and then hangs while it stops its extensions.
        process.wait()


@pytest.fixture(scope="module")
def lab(context, server):
    return Lab(context.new_page(), *server)

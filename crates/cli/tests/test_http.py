"""A node's status over HTTP: as JSON, for Prometheus, and as a page in a real browser."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess

import numpy as np
import pytest

from conftest import PATIENCE

ONES = np.ones(4, "f4")
MARKUP = '<img src=x onerror="document.title=1"></script>\\ "},x="é'
LONG_ID = 2**64 - 1


def fetch(address, path, method="GET", **request):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, path, **request)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Site:
    """A node that serves HTTP."""

    def __init__(self, ndwire):
        self.ndwire = ndwire
        self.process = ndwire.start("serve", "--listen", "127.0.0.1:0", "--http", 0, "--json")
        started = json.loads(self.process.stdout.readline())
        self.node, self.address = started["address"], started["http"]

    def get(self, path):
        status, body = fetch(self.address, path)
        assert status == 200, body
        return body

    def connect(self):
        host, port = self.address.split(":")
        return socket.create_connection((host, port), timeout=PATIENCE)

    def pushed(self, name, flags, workers):
        model = self.ndwire.model(self.node, name).create("--shape", 4, *flags.split())
        for worker in workers:
            model.run("push", ONES, "--worker", worker)
        return model

    def only_model(self):
        [model] = json.loads(self.get("/status"))["models"]
        return model


@pytest.fixture
def site(ndwire):
    return Site(ndwire)


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH")


def places(model):
    return [(it["id"], it["behind"], it["is_awaited"]) for it in model["workers"]]


def test_it_is_off_unless_asked_for_and_a_bare_port_is_on_loopback(ndwire, site):
    plain = ndwire.start("serve", "--listen", "127.0.0.1:0", "--json")
    assert json.loads(plain.stdout.readline())["http"] is None
    assert site.address.startswith("127.0.0.1:")
    assert site.get("/healthz") == "ok\n"
    error = ndwire.fails("serve", "--listen", "127.0.0.1:0", "--http", site.address)
    assert f"cannot listen on {site.address}" in error


def test_status_names_the_worker_that_holds_up_a_sync_pass(ndwire, site):
    model = site.pushed("w", "--updater sync --workers 3", [0, 1, 2])
    assert site.only_model()["waiting_for"] is None
    for worker in (0, 0, 2):
        model.run("push", ONES, "--worker", worker)
    status = site.only_model()
    assert (status["version"], status["waiting_for"]) == (1, "worker 1")
    assert places(status) == [(1, 2, True), (2, 1, False), (0, 0, False)]
    assert "waiting for worker 1" in ndwire.run("status", site.node)

    model.start("pull", "--out", "w.npy", "--worker", 0)
    ndwire.wait_until(lambda: site.only_model()["waiting_readers"] == 1)
    model.run("leave", "--worker", 1)
    assert places(site.only_model()) == [(2, 1, True), (0, 0, False), (1, 0, False)]


def test_ssp_is_held_up_only_past_its_staleness(site):
    model = site.pushed("w", "--updater ssp --workers 2 --staleness 1", [1, 0, 0])
    assert places(site.only_model()) == [(1, 1, False), (0, 0, False)]
    model.run("push", ONES, "--worker", 0)
    model.run("join", "--worker", 7)
    assert places(site.only_model()) == [(1, 2, True), (7, 2, True), (0, 0, False)]


def test_status_lists_every_model_of_many_once(site):
    names = [f"m{number:02}" for number in range(70)]
    for name in names:
        site.pushed(name, "", [])
    assert [it["name"] for it in json.loads(site.get("/status?a=b"))["models"]] == names


def test_a_name_stays_inside_its_label(site):
    site.pushed(MARKUP, "--updater sync --workers 2", [0, 1, 0])
    label = json.dumps(MARKUP, ensure_ascii=False)
    lines = site.get("/metrics").splitlines()
    assert f"ndwire_model_version{{model={label}}} 1.0" in lines
    assert f'ndwire_worker_awaited{{model={label},worker="1"}} 1.0' in lines


@pytest.mark.heavy("promtool")
def test_promtool_accepts_the_metrics(site):
    def check():
        command = [tool("promtool"), "check", "metrics"]
        done = subprocess.run(command, input=site.get("/metrics"), text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")

    check()
    site.pushed(MARKUP, "--updater sync --workers 2 --rule adam", [0, 1, 0])
    check()


@pytest.mark.parametrize(
    ("method", "path", "host", "status"),
    [
        ("GET", "/status", "localhost:9", 200),
        ("GET", "/status", "[::1]", 200),
        ("GET", "/status", "rebound.example:9", 403),
        ("GET", "/status", "127.0.0.1.example", 403),
        ("POST", "/status", "localhost", 405),
        ("GET", "/nothing", "localhost", 404),
        ("GET", "/" + "x" * 40_000, "localhost", 400),
    ],
    ids=lambda it: str(it)[:20],
)
def test_it_only_reads_and_only_under_a_name_of_loopback(site, method, path, host, status):
    assert fetch(site.address, path, method, headers={"Host": host}, body="x")[0] == status


def test_a_request_may_come_in_pieces_and_head_gets_no_body(site):
    with site.connect() as connection:
        connection.sendall(b"HEAD / HT")
        site.get("/healthz")
        connection.sendall(b"TP/1.1\r\n\r\n")
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\n")


def test_clients_that_say_nothing_hold_few_descriptors_and_lock_nobody_out(site):
    def descriptors():
        return len(os.listdir(f"/proc/{site.process.pid}/fd"))

    before = descriptors()
    with contextlib.ExitStack() as silent:
        for _ in range(100):
            silent.enter_context(site.connect()).sendall(b"GET /status")
        assert site.get("/healthz") == "ok\n"
        assert descriptors() <= before + 64
        site.process.terminate()
        site.ndwire.finish(site.process)


class Browser:
    """Chromium, through the WebDriver protocol."""

    def __init__(self, driver, chromium, folder):
        ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
        self.address, self.path = f"127.0.0.1:{next(filter(None, ports))[1]}", "/session"
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
        flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
        options = {"binary": chromium, "args": [*flags.split(), f"user-data-dir={folder}"]}
        session = self.call("", capabilities={"alwaysMatch": {"goog:chromeOptions": options}})
        self.path += "/" + session["sessionId"]

    def call(self, command, **arguments):
        status, body = fetch(self.address, self.path + command, "POST", body=json.dumps(arguments))
        assert status == 200, body
        return json.loads(body)["value"]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)"
        return self.call("/execute/sync", script=script, args=[selector])


@pytest.fixture
def browser(tmp_path):
    command = [tool("chromedriver"), "--port=0"]
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(driver.terminate)
        browser = Browser(driver, tool("chromium"), tmp_path / "profile")
        stack.callback(fetch, browser.address, browser.path, "DELETE")
        yield browser


@pytest.mark.heavy("Chromium")
def test_the_page_shows_who_holds_up_a_pass_as_it_changes(ndwire, site, browser):
    site.pushed("0 idle", "", [])
    model = site.pushed(MARKUP, "--updater sync --workers 2", [0, LONG_ID, 0])
    browser.call("/url", url=f"http://{site.address}/")
    ndwire.wait_until(lambda: browser.texts(".held .verdict") == [f"Waiting for worker {LONG_ID}"])
    assert browser.texts("h2") == [MARKUP, "0 idle"]
    assert browser.texts(".awaited b") == [f"worker {LONG_ID}"]
    assert browser.texts("img") == []

    model.run("push", ONES, "--worker", LONG_ID)
    ndwire.wait_until(lambda: browser.texts(".verdict") == ["Nobody is held up"] * 2)
    assert browser.texts("#alarm:not([hidden])") == []
    site.process.kill()
    ndwire.wait_until(lambda: "does not answer" in str(browser.texts("#alarm:not([hidden])")))


@pytest.mark.heavy("root")
@pytest.mark.parametrize(("flags", "expected"), [([], 403), (["--plaintext"], 200)])
def test_another_user_reads_the_status_on_loopback_only_with_plaintext(ndwire, flags, expected):
    node = ndwire.start("serve", "--listen", "127.0.0.1:0", "--http", 0, "--json", *flags)
    address = json.loads(node.stdout.readline())["http"]
    paths = ["/status", "/metrics", "/healthz"]
    assert [fetch(address, path)[0] for path in paths] == [200, 200, 200]
    # A socket belongs to the effective user that opens it.
    os.seteuid(12345)
    try:
        statuses = [fetch(address, path)[0] for path in paths]
    finally:
        os.seteuid(0)
    assert statuses == [expected, expected, 200]

"""Signals, exit and fork."""

import signal
import time

import ndwire as nd
import numpy as np
import pytest

WAITS = {
    "recv": "nd.Subscriber('udp://127.0.0.1:0').recv",
    "spinning recv": "nd.Subscriber('udp://127.0.0.1:0', spin=True).recv",
    "ipc recv": "nd.Subscriber(f'ipc://quiet{os.getpid()}').recv",
    "wait_for": "nd.Publisher('fanout://127.0.0.1:0').wait_for",
    "send": "partial(nd.Publisher('fanout://127.0.0.1:0').send, b'x')",
    "full send": "partial(flood, nd.Publisher(unread.channel, timeout=None))",
    "borrow": "partial(nd.Publisher(f'ipc://quiet{os.getpid()}').borrow, 10**6, 'u1')",
    "push_pull": "partial(w.push_pull, np.ones(1))",
    "follow": "partial(list, w.follow())",
    "absent node": "nd.connect(unread.channel).status",
    "node": "node.wait",
    "another thread's turn": "in_use(nd.Subscriber('udp://127.0.0.1:0')).recv",
    "asyncio": "lambda: asyncio.run(nd.run_async(w.push_pull, np.ones(1)))",
}
PRELUDE = """
import asyncio, threading
from functools import partial

def flood(pub):
    with pub:
        while True:
            pub.send(bytes(10**6))

def in_use(sub):
    threading.Thread(target=sub.recv, daemon=True).start()
    time.sleep(0.1)
    return sub

node, unread = nd.Node(), nd.Subscriber("udp://127.0.0.1:0", 99 if "absent" in args[0] else 1)
ps = nd.connect(node.address, 0, timeout=None)
w = ps.create("w", np.zeros(1), updater=nd.Sync(workers=2))
"""


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_frees_the_gil_and_ends_at_ctrl_c(script, name):
    # The timer's thread can only print while the waiting one is without the GIL.
    code = f"""
wait = {WAITS[name]}
threading.Timer(0.3, print, ["waiting"]).start()
try:
    wait()
except KeyboardInterrupt:
    print("interrupted")
"""
    process = script(PRELUDE + code, name)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert process.finish() == "interrupted\n"


def test_ctrl_c_is_not_lost_while_a_dropped_publisher_waits(script):
    code = """
        import contextlib, signal
        unread = nd.Subscriber("udp://127.0.0.1:0")
        pub = nd.Publisher(unread.channel)
        with contextlib.suppress(TimeoutError):
            while True:
                pub.send(bytes(10**5), timeout=0.5)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        del pub
        for _ in range(600):
            time.sleep(0.1)
    """
    assert script(code).finish(-signal.SIGINT).endswith("KeyboardInterrupt\n")


def test_a_signal_handler_may_return_or_close(script):
    code = """
        import signal
        sub, ticks = nd.Subscriber("udp://127.0.0.1:0"), []

        def tick(*_):
            ticks.append(1)
            if len(ticks) == 3:
                sub.close()

        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        print(list(sub), len(ticks) >= 3)
        nd.Subscriber(sub.channel)  # The stream would still be taken if it were not closed.
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert script(code).finish() == "[] True\n"


def run_until_sigterm(script, code, *args):
    """Sends SIGTERM once the script has printed a line and has had time to begin its wait."""
    process = script(code, *args)
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    return process


# Signal handlers run in the main thread, wherever the wait is.
RUN_WAIT = """
from concurrent.futures import ThreadPoolExecutor
signal.signal(signal.SIGTERM, handle_sigterm)
print("waiting")
print(wait() if args[0] == "main" else ThreadPoolExecutor().submit(wait).result())
"""
WAITING_THREADS = ["main", "other"]


@pytest.mark.parametrize("thread", WAITING_THREADS)
def test_a_signal_handler_reads_stats_and_leaves_during_a_receive(script, kind, thread):
    code = """
if args[1] == "fanout":
    pub = nd.Publisher("fanout://127.0.0.1:0")
    sub = nd.Subscriber(pub.channel)
else:
    sub = nd.Subscriber("udp://127.0.0.1:0" if args[1] == "udp" else f"ipc://leave{os.getpid()}")
    pub = nd.Publisher(sub.channel)
pub.send(b"first")
first = sub.recv()

def handle_sigterm(*_):
    print(sub.stats()["messages"], sub.publishers)
    sub.leave()

def wait():
    return [first.data, *sub]
"""
    process = run_until_sigterm(script, code + RUN_WAIT, thread, kind)
    assert process.finish() == "1 1\n[b'first']\n"


@pytest.mark.parametrize("thread", WAITING_THREADS)
@pytest.mark.parametrize("kind", ["udp", "ipc"])
def test_a_signal_handler_reads_stats_during_a_blocked_send(script, channel, thread):
    code = """
pub, sent_count = nd.Publisher(args[1], timeout=60), 0
pub.wait_for(1)
try:
    while True:
        pub.send(np.full(2000, sent_count), timeout=1)
        sent_count += 1
except nd.TimeoutError:
    pass

def handle_sigterm(*_):
    print(pub.stats()["messages"])

def wait():
    pub.send(np.full(2000, sent_count))
    return pub.stats()["messages"]
"""
    with nd.Subscriber(channel, timeout=60) as sub:
        process = run_until_sigterm(script, code + RUN_WAIT, thread, sub.channel)
        count_in_handler = int(process.stdout.readline())
        assert count_in_handler > 0
        received = [sub.recv().array[-1] for _ in range(count_in_handler + 1)]
        assert received == list(range(count_in_handler + 1))
        assert process.finish() == f"{count_in_handler + 1}\n"


@pytest.mark.parametrize("thread", WAITING_THREADS)
def test_a_signal_handler_saves_and_leaves_during_a_push_pull(
    script, ps, servers, tmp_path, thread
):
    code = """
ps = nd.connect(args[1], worker=1, timeout=60)
w = ps.open("w")

def handle_sigterm(*_):
    saved = w.save("saved.safetensors")
    w.leave()
    print(saved, w.version, w.next_pass, len(ps.status()))

def wait():
    return w.push_pull(np.full(2, 4.0))
"""
    w = ps.create("w", np.ones(2), updater=nd.Sync(workers=2), rule=nd.Add())
    process = script(code + RUN_WAIT, thread, ",".join(servers))
    assert process.stdout.readline() == "waiting\n"
    with nd.connect(servers, worker=1) as observer:
        while observer.open("w").next_pass == 0:
            assert process.poll() is None
            time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert process.stdout.readline() == "0 0 1 2\n"
    assert ps.load("saved", tmp_path / "saved.safetensors").pull().tolist() == [1, 1]
    # The interrupted push counts once, and the next pass does not wait for its worker.
    assert w.push_pull(np.full(2, 2.0)).tolist() == [7, 7]
    assert process.finish() == "[7. 7.]\n"
    assert w.push_pull(np.ones(2)).tolist() == [8, 8]


def test_a_receive_keeps_its_timeout_across_signal_handlers(script):
    code = """
        sub, counts = nd.Subscriber("udp://127.0.0.1:0", timeout=0.3), []
        signal.signal(signal.SIGALRM, lambda *_: counts.append(sub.stats()["messages"]))
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        for keywords in [{}, {"timeout": 0.3}]:
            began_at = time.monotonic()
            try:
                sub.recv(**keywords)
            except nd.TimeoutError:
                print(time.monotonic() - began_at >= 0.29, set(counts))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert script(code).finish() == "True {0}\n" * 2


SEND = "[pub.send(np.full(50_000, n)) for n in range(100)]"
ENDINGS = {
    "global": f"pub = nd.Publisher(args[0]); {SEND}",
    "local": f"def main():\n    pub = nd.Publisher(args[0]); {SEND}\nmain()",
    "cycle": f"pub = nd.Publisher(args[0]); {SEND}; cycle = [pub]; cycle.append(cycle); del pub",
    "daemon thread": f"""
import threading
pub, sub = nd.Publisher(args[0]), nd.Subscriber("udp://127.0.0.1:0")
threading.Thread(target=sub.recv, daemon=True).start()
{SEND}""",
    "atexit": f"import atexit; atexit.register(lambda: {SEND}); pub = nd.Publisher(args[0])",
    "multiprocessing": f"""
import multiprocessing
def main():
    global pub
    pub = nd.Publisher(args[0]); {SEND}
multiprocessing.get_context("fork").Process(target=main).start()""",
    "thread of a child": f"""
import multiprocessing, threading
def main():
    pub = nd.Publisher(args[0])
    threading.Timer(0.3, lambda: {SEND}).start()
multiprocessing.get_context("fork").Process(target=main).start()""",
    "signal handler": f"""
import signal
pub, sub = nd.Publisher(args[0]), nd.Subscriber("udp://127.0.0.1:0")
signal.signal(signal.SIGALRM, lambda *_: (sub.close(), {SEND}, pub.close()))
signal.setitimer(signal.ITIMER_REAL, 0.1)
list(sub)""",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", ["udp", "ipc"])
def test_a_script_that_simply_ends_delivers(script, channel, ending):
    with nd.Subscriber(channel, timeout=60) as sub:
        process = script(ENDINGS[ending], sub.channel)
        assert [sub.recv().array[-1] for _ in range(100)] == list(range(100))
        process.finish()
        # A publisher that had not said goodbye would be a LossError in shared memory.
        with pytest.raises(nd.TimeoutError):
            sub.recv(timeout=0.05)


# Each has the code of the module, and that of the child's target.
CHILDREN = {
    "global": ("", f"global pub; pub = nd.Publisher(args[0]); {SEND}"),
    "thread": ("", f"global pub; pub = nd.Publisher(args[0]); later(lambda: {SEND})"),
    "opened by a thread": (
        f"def send():\n    global pub; pub = nd.Publisher(args[0]); {SEND}",
        "later(send)",
    ),
    "opened on import": (
        "if __name__ != '__main__': pub = nd.Publisher(args[0])",
        f"global pub; pub = globals().get('pub') or nd.Publisher(args[0]); {SEND}",
    ),
}


@pytest.mark.parametrize("child", CHILDREN)
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("kind", ["udp", "ipc"])
def test_a_multiprocessing_child_that_simply_ends_delivers(script, channel, method, child):
    module_code, target_code = CHILDREN[child]
    code = f"""
import multiprocessing, threading
{module_code}

def later(function):
    threading.Timer(0.1, function).start()

def main():
    {target_code}

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    context.set_forkserver_preload(["ndwire"])
    child = context.Process(target=main)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""
    with nd.Subscriber(channel, until_end=True, timeout=60) as sub:
        process = script(code, sub.channel)
        # A publisher that ends without closing is a LossError.
        assert [message.array[-1] for message in sub] == list(range(100))
        process.finish()


def test_a_script_that_raises_delivers_too(script):
    with nd.Subscriber("udp://127.0.0.1:0", timeout=60) as sub:
        code = f"def main():\n    pub = nd.Publisher(args[0]); {SEND}; 1 / 0\nmain()"
        process = script(code, sub.channel)
        assert [sub.recv().array[-1] for _ in range(100)] == list(range(100))
        assert "ZeroDivisionError" in process.finish(1)


@pytest.mark.parametrize("kind", ["udp", "ipc"])
@pytest.mark.parametrize("keyed", [False, True], ids=["plain", "keyed"])
def test_children_have_their_own_handles_and_leave_the_parents_alone(script, channel, keyed):
    code = """
        key = nd.Key.generate() if args[1] == "True" else None
        sub, node = nd.Subscriber(args[0], key=key, timeout=60), nd.Node(key=key)
        pub = nd.Publisher(sub.channel, key=key)
        server = f"udp://{node.address}" if "udp" in args[0] else node.address
        ps = nd.connect(server, key=key)
        w = ps.create("w", np.zeros(1))
        versions = w.follow()

        def child():
            for call in [sub.recv, pub.flush, w.pull, ps.status, versions.recv, node.wait]:
                try:
                    call()
                except nd.ForkError:
                    continue
                sys.exit(f"{call} did not raise")
            pub.close()
            nd.connect(server, key=key).open("w").push(np.ones(1))
            own = nd.Publisher(sub.channel, key=key)
            own.send(b"child")
            sys.exit(0)

        for number in range(10):
            pub.send(b"before")
            if (pid := os.fork()) == 0:
                child()
            assert os.waitpid(pid, 0)[1] == 0
            pub.send(b"after")
            assert sorted(sub.recv().data for _ in range(3)) == [b"after", b"before", b"child"]
        pub.close()
        print(w.pull())
    """
    assert script(code, channel, keyed).finish() == "[10.]\n"


@pytest.mark.parametrize("kind", ["udp", "ipc"])
def test_a_child_keeps_the_arrays_that_it_inherits(script, channel):
    code = """
        sub = nd.Subscriber(args[0], timeout=60)
        pub = nd.Publisher(sub.channel)
        pub.send(np.full(100_000, 7))
        array, (gate, opener) = sub.recv().array, os.pipe()
        if (pid := os.fork()) == 0:
            os.read(gate, 1)
            sys.exit(int((array != 7).any()))
        del array
        for _ in range(100):
            pub.send(np.zeros(100_000, int))
            sub.recv()
        os.write(opener, b"x")
        print(os.waitpid(pid, 0)[1])
    """
    assert script(code, channel).finish() == "0\n"


def test_a_model_outlives_the_name_of_its_client(servers):
    w = nd.connect(servers).create("w", np.ones(2))
    assert w.aggregate("sum") == 2

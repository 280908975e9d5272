"""Publishers and subscribers as Python objects."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ndwire as nd
import numpy as np
import pytest


def test_a_large_message_crosses_between_threads(stream, same):
    (pub, sub), array = stream, np.arange(20_000_000, dtype="i4")
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(sub.recv)
        pub.send(array)
        same(receiving.result().array, array)


def test_threads_share_a_publisher(stream):
    pub, sub = stream
    with ThreadPoolExecutor(4) as pool:
        sending = [
            pool.submit(lambda it: [pub.send([it, n]) for n in range(500)], it) for it in range(4)
        ]
        received = np.array([sub.recv().array for _ in range(2000)])
    for thread, done in enumerate(sending):
        done.result()
        assert received[received[:, 0] == thread, 1].tolist() == list(range(500))


def test_counters_are_read_from_a_handle_or_from_the_process(stream):
    pub, sub = stream
    for _ in range(3):
        pub.send(bytes(1000))
        sub.recv()
    for stats in [pub.stats(), sub.stats()]:
        assert (stats["messages"], stats["bytes"], len(stats["peers"])) == (3, 3000, 1)
    assert [it["messages"] for it in nd.stats() if it["channel"] == pub.channel] == [3, 3]


def test_latest_counts_what_it_skips(connect, kind):
    pub, sub = connect(kind, {"latest": True})
    for number in range(200):
        pub.send(np.full(10_000, number))
    seen = -1
    while seen < 199:
        message = sub.recv()
        assert message.array[0] == seen + 1 + message.skipped
        seen = message.array[0]


def test_iteration_ends_with_what_was_acknowledged_before_leaving(stream):
    pub, sub = stream
    for number in range(100):
        pub.send(number)
    pub.flush()
    sub.leave()
    assert [message.array for message in sub] == list(range(100))


def test_closing_reports_unread_messages_to_both_ends(stream):
    pub, sub = stream
    for number in range(100):
        pub.send(number)
    pub.flush()
    sub.recv()
    assert (sub.close(), sub.close()) == (99, 0)
    with pytest.raises(nd.LossError, match="before it had taken 99 of the messages"):
        pub.close()


def test_iteration_can_end_with_the_last_publisher(channel):
    if "fanout" in channel:
        first = second = nd.Publisher(channel)
        sub = nd.Subscriber(first.channel, until_end=True, timeout=60)
    else:
        sub = nd.Subscriber(channel, until_end=True, timeout=60)
        first, second = nd.Publisher(sub.channel), nd.Publisher(sub.channel)
    first.send(1)
    second.send(2)
    if second is not first:
        second.close()
    first.send(3)
    first.close()
    assert sorted(message.array for message in sub) == [1, 2, 3]


def test_closing_ends_the_wait_of_another_thread(stream):
    pub, sub = stream
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(list, sub)
        pub.wait_for()
        sub.close()
        assert receiving.result() == []
    with pytest.raises(nd.ClosedError, match="Subscriber is closed"):
        sub.recv()
    sub.close()


def test_timeouts_are_pythons_and_say_what_was_missing(channel):
    with nd.Subscriber(channel.replace(":0", ":9") if "fanout" in channel else channel, 2) as sub:
        with pytest.raises(TimeoutError, match="a message"):
            sub.recv(timeout=0)
        alone = channel if "fanout" in channel else sub.channel
        with nd.Publisher(alone, timeout=0.05) as pub:
            with pytest.raises(nd.TimeoutError, match="a subscriber"):
                pub.send(b"nobody")
            with pytest.raises(nd.TimeoutError, match="3 subscribers"):
                pub.wait_for(3, timeout=0.01)


def test_a_full_stream_times_out_and_loses_nothing(stream):
    (pub, sub), sent = stream, 0
    with pytest.raises(nd.TimeoutError, match="to take what it was sent"):
        for sent in range(10_000):
            pub.send(np.full(100_000, sent, "i4"), timeout=0.5)
    assert [sub.recv().array[-1] for _ in range(sent)] == list(range(sent))
    pub.send(b"next")
    assert sub.recv().data == b"next"


def test_a_publisher_that_dies_is_a_loss(script):
    with nd.Subscriber("udp://127.0.0.1:0", peer_timeout=1, timeout=60) as sub:
        code = "pub = nd.Publisher(args[0]); pub.send(b'one'); pub.flush(); os._exit(0)"
        script(code, sub.channel).finish()
        assert sub.recv().data == b"one"
        with pytest.raises(ConnectionError, match="messages may be missing"):
            sub.recv()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"channel": "tcp://127.0.0.1:1"}, ValueError, "not a channel"),
        ({"mtu": 1001}, ValueError, "mtu is 1001"),
        ({"mtu": -1}, ValueError, "mtu"),
        ({"mtu": "big"}, TypeError, "mtu"),
        ({"mut": 1408}, TypeError, "'mut'"),
        ({"timeout": -1}, ValueError, "0 seconds or more"),
        ({"timeout": float("nan")}, ValueError, "0 seconds or more"),
        ({"key": "team.key"}, TypeError, "key"),
        ({"key_file": "/nonexistent/team.key"}, OSError, "cannot read the key file"),
    ],
)
def test_bad_arguments_are_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        nd.Subscriber(**{"channel": "udp://127.0.0.1:0", **arguments})


def test_a_key_lets_in_its_holders_alone(connect, kind, tmp_path, monkeypatch):
    key = nd.Key.generate()
    key.save(tmp_path / "key")
    assert nd.Key.read(tmp_path / "key") == key != nd.Key.from_bytes(bytes(32))
    pub, sub = connect(kind, key=key)
    pub.send(b"sealed")
    assert sub.recv().data == b"sealed"

    with nd.Node(key_file=tmp_path / "key") as node:
        with pytest.raises(PermissionError, match="needs a key"):
            nd.connect(node.address).status()
        monkeypatch.setenv("NDWIRE_KEY_FILE", str(tmp_path / "key"))
        assert len(nd.connect(node.address).status()) == 1


def test_a_key_is_never_shown_or_pickled():
    key = nd.Key.from_bytes(b"\xab" * 32)
    assert "abab" not in repr(key).split(" at ")[0]
    with pytest.raises(TypeError):
        pickle.dumps(key)


def test_errors_survive_pickling():
    with pytest.raises(nd.TimeoutError) as raised:
        nd.Subscriber("udp://127.0.0.1:0").recv(0)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.accepted) == (nd.TimeoutError, str(raised.value), False)


def test_the_command_and_the_module_understand_each_other(tmp_path, same):
    array = np.arange(12.0).reshape(3, 4)
    np.save(tmp_path / "a.npy", array)
    with nd.Subscriber("udp://127.0.0.1:0", timeout=60) as sub:
        command = [sys.executable, "-m", "ndwire", "pub", sub.channel, tmp_path / "a.npy"]
        subprocess.run(command, check=True, timeout=60)
        same(sub.recv().array, array)


def test_pytorch_is_not_imported(script):
    code = """
        sub = nd.Subscriber("udp://127.0.0.1:0")
        nd.Publisher(sub.channel).send({"a": [1]})
        print(sub.recv()["a"], "torch" in sys.modules)
    """
    assert script(code).finish() == "[1] False\n"

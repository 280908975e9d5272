"""Writes to received arrays by code that ignores NumPy's read-only flag."""

import ctypes
import re
from pathlib import Path

import ndwire as nd
import numpy as np
import pytest


def overwrite(array):
    ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)


def read_private_bytes():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


@pytest.mark.parametrize("size", [4096, 20_000, 400_000, 3 << 20])
def test_a_write_changes_no_later_message(stream, size):
    pub, sub = stream
    # Every segment is reused, both after a write and after none.
    for number in range(80 if size < 1 << 20 else 8):
        pub.send(np.full(size, number, "u1"))
        array = sub.recv().array
        assert (array == number).all()
        if number % 3 == 0:
            overwrite(array[size // 2 :])
            assert array[-1] == 0xFF


@pytest.mark.parametrize("latest", [False, True])
def test_a_write_does_not_reach_another_subscriber(connect, latest):
    pub, writer = connect("ipc", {"latest": latest})
    with nd.Subscriber(pub.channel, timeout=60) as reader:
        pub.wait_for(2, 60)
        for number in range(12):
            pub.send(np.full(1 << 20, number, "u1"))
            written, other = writer.recv().array, reader.recv().array
            assert (written == number).all()
            overwrite(written)
            assert (other == number).all()


def test_a_write_to_values_leaves_the_rest_of_the_message(carry):
    sent = {"first": np.zeros(100_000, "u1"), "second": np.arange(1000)}
    message = carry(sent, {"step": 1})
    overwrite(message["first"])
    out = message.copy_to({name: np.empty_like(array) for name, array in sent.items()})
    assert (out["first"] == 0xFF).all() and (out["second"] == sent["second"]).all()
    assert message.meta == {"step": 1}


def test_a_frame_that_is_overwritten_is_an_error(carry):
    message = carry(np.zeros(100_000, "u1"))
    overwrite(np.frombuffer(message.buffer, "u1"))
    assert "100" in repr(message)
    with pytest.raises(nd.InvalidError):
        _ = message.array


def test_only_written_pages_are_copied_and_only_until_the_message_is_dropped(connect):
    (pub, sub), size = connect("ipc"), 64 << 20
    pub.borrow(size, "u1").send()
    baseline = read_private_bytes()
    array = sub.recv().array
    assert array.max() == 0 and read_private_bytes() - baseline < size // 4
    overwrite(array)
    assert read_private_bytes() - baseline > size // 2
    del array
    assert read_private_bytes() - baseline < size // 4


def test_a_mapping_that_is_locked_between_messages_shows_the_next(connect):
    (pub, sub), size = connect("ipc"), 20_000
    lock_pages = ctypes.CDLL(None).mlock
    for number in range(80):
        pub.send(np.full(size, number, "u1"))
        array = sub.recv().array
        assert (array == number).all()
        address = array.ctypes.data & ~4095
        del array
        if number < 2:
            # As `mlockall` does, this copies the pages.
            assert lock_pages(ctypes.c_void_p(address), ctypes.c_size_t(size)) == 0


def test_writes_are_discarded_where_the_page_tables_cannot_be_read(script):
    code = """
        import ctypes, resource
        sub = nd.Subscriber(f"ipc://writes{os.getpid()}", timeout=60)
        pub = nd.Publisher(sub.channel)
        pub.send(np.ones(1))
        sub.recv().array
        # No file of /proc can be opened from here on.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for number in range(30):
            pub.send(np.full(400_000, number, "u1"))
            array = sub.recv().array
            assert (array == number).all()
            ctypes.memset(array.ctypes.data + 200_000, 0xFF, 1)
    """
    process = script(code)
    # The search for peers may log that it has no descriptor either.
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors


def test_a_child_and_its_parent_cannot_change_each_others_messages(script):
    code = """
        import ctypes
        sub = nd.Subscriber(f"ipc://writes{os.getpid()}", timeout=60)
        pub = nd.Publisher(sub.channel)
        pub.send(np.ones(400_000, "u1"))
        array, (gate, opener) = sub.recv().array, os.pipe()
        ctypes.memset(array.ctypes.data, 2, 1)
        if (pid := os.fork()) == 0:
            os.read(gate, 1)
            ctypes.memset(array.ctypes.data + 100_000, 2, 1)
            os._exit(int(array.sum() != 400_002))
        ctypes.memset(array.ctypes.data, 9, 300_000)
        del array
        for _ in range(30):
            pub.send(np.full(400_000, 3, "u1"))
            assert (sub.recv().array == 3).all()
        os.write(opener, b"x")
        print(os.waitpid(pid, 0)[1])
    """
    assert script(code).finish() == "0\n"


def test_a_write_to_a_local_pull_changes_no_later_pull():
    with nd.Node() as node, nd.connect(node.address, timeout=60) as client:
        model = client.create("weights", np.ones(100_000, "f4"))
        for _ in range(20):
            values = model.pull()
            assert (values == 1).all()
            overwrite(values)


@pytest.mark.heavy("PyTorch")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("function_name", ["from_numpy", "as_tensor", "from_dlpack"])
def test_pytorch_writes_to_a_message_without_a_copy(connect, function_name):
    torch = pytest.importorskip("torch")
    pub, sub = connect("ipc")
    for _ in range(20):
        pub.send(np.ones(100_000, "f4"))
        array = sub.recv().array
        getattr(torch, function_name)(array).add_(1)
        assert (array == 2).all()

"""Arrays that a publisher lends to be filled in place."""

import ctypes
import gc

import ndwire as nd
import numpy as np
import pytest

SIZES = [0, 5, 100_000]


@pytest.mark.parametrize("size", SIZES)
def test_a_borrowed_array_is_sent_and_stays_readable(stream, size):
    (pub, sub), sent = stream, []
    for number in range(50):
        with pub.borrow((size, 2), "i4", meta={"number": number}) as loan:
            loan.array[:] = number
        sent.append(loan.array)
        message = sub.recv()
        assert (message.meta["number"], message.array.shape) == (number, (size, 2))
        assert (message.array == number).all()
    pub.close()
    gc.collect()
    assert all((array == number).all() for number, array in enumerate(sent))


def test_several_arrays_are_borrowed_by_name(stream):
    pub, sub = stream
    with pub.borrow({"image": ((480, 64), np.uint8), "joints": (7, "f8")}) as arrays:
        arrays["image"][:], arrays["joints"][:] = 9, 0.5
    message = sub.recv()
    assert (message["image"].sum(), message["joints"].tolist()) == (9 * 480 * 64, [0.5] * 7)


def test_shared_memory_sends_the_very_memory_that_was_lent(connect):
    pub, sub = connect("ipc")
    with pub.borrow(100_000, "u1") as loan:
        loan.array[:] = 1
        address = loan.array.ctypes.data
    received = sub.recv().array
    # Only a raw pointer gets past the read-only flag.
    ctypes.memset(address, 2, 1)
    assert received[0] == 2


def test_a_write_to_a_sent_loan_changes_no_message(stream):
    pub, sub = stream
    with pub.borrow(100_000, "u1") as loan:
        loan.array[:] = 1
    ctypes.memset(loan.array.ctypes.data, 2, 100_000)
    assert (sub.recv().array == 1).all()


@pytest.mark.parametrize("size", [100, 1 << 20])
@pytest.mark.parametrize("keeps_alias", [False, True])
def test_a_subscriber_that_joins_later_gets_no_earlier_bytes(connect, size, keeps_alias):
    for kind in ["ipc", "fanout"]:
        pub, first = connect(kind)
        for _ in range(10):
            with pub.borrow(size, "u1") as loan:
                loan.array[:] = 7
            first.recv()
        del loan
        with nd.Subscriber(pub.channel, timeout=60) as second:
            pub.wait_for(2, 60)
            with pub.borrow(size, "u1") as loan:
                alias = loan.array if keeps_alias else None
            assert not second.recv().array.any()
            del alias


@pytest.mark.parametrize("alias", [lambda it: it[::2], memoryview], ids=["slice", "memoryview"])
def test_nothing_that_is_kept_can_change_the_message(stream, alias):
    pub, sub = stream
    with pub.borrow(100_000, "u1") as loan:
        loan.array[:] = 1
        kept = alias(loan.array)
    kept[0] = 2
    with pytest.raises(ValueError, match="read-only"):
        loan.array[0] = 2
    assert (sub.recv().array == 1).all()


def test_an_exception_sends_nothing(stream):
    pub, sub = stream
    with pytest.raises(ZeroDivisionError), pub.borrow(100_000, "u1"):
        _ = 1 / 0
    pub.send(b"next")
    assert sub.recv().data == b"next"


def test_other_messages_pass_a_loan(stream):
    pub, sub = stream
    with pub.borrow(20_000, "u1") as outer:
        outer.array[:] = 3
        with pub.borrow(20_000, "u1") as inner:
            inner.array[:] = 1
        pub.send(np.full(20_000, 2, "u1"))
    assert [set(sub.recv().array) for _ in range(3)] == [{1}, {2}, {3}]


def test_a_loan_is_sent_once(stream):
    pub, sub = stream
    with pub.borrow(20_000, "u1") as loan:
        loan.send()
    pub.send(b"next")
    assert [len(sub.recv().data) > 20_000, sub.recv().data] == [True, b"next"]


def test_a_child_and_its_parent_cannot_change_each_others_loans(script):
    code = """
        sub = nd.Subscriber(f"ipc://loans{os.getpid()}", timeout=60)
        pub = nd.Publisher(sub.channel)
        with pub.borrow(100_000, "u1") as sent:
            sent.array[:] = 1
        unsent, (gate, opener) = pub.borrow(100_000, "u1"), os.pipe()
        unsent.array[:] = 2
        if (pid := os.fork()) == 0:
            os.read(gate, 1)
            unsent.array[:] = 9
            sys.exit(int((sent.array != 1).any()))
        unsent.send()
        kept = [sub.recv().array for _ in range(2)].pop()
        del sent, unsent
        for _ in range(50):
            pub.send(np.full(100_000, 3, "u1"))
            last = sub.recv().array
        os.write(opener, b"x")
        print(os.waitpid(pid, 0)[1], kept.max(), last.max())
    """
    assert script(code).finish() == "0 2 3\n"

"""What goes into a message comes out exactly."""

import gc
import time

import ml_dtypes
import ndwire as nd
import numpy as np
import pytest

DTYPES = [*"?bhilBHILefdFD", ml_dtypes.bfloat16]


def noise(shape, dtype, seed=0):
    """Any bits at all, NaNs among them."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    count = int(np.prod(shape)) * dtype.itemsize
    return (
        random.integers(2 if dtype.kind == "b" else 256, size=count, dtype="u1")
        .view(dtype)
        .reshape(shape)
    )


def layouts(array):
    yield from [array, array.T, array[::-1], array[:, ::-2, 1:], array.transpose(1, 2, 0)[::-1]]
    yield from [array[0, 0, 0, ...], array[:0], array[:, :0].T, array[1, :, 2], array[:1, :1, ::-1]]
    yield np.broadcast_to(array[:, :1], array.shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda it: np.dtype(it).name)
def test_every_type_and_layout_comes_back(connect, same, dtype):
    pub, sub = connect("udp")
    for array in layouts(noise((5, 37, 41), dtype)):
        pub.send(array)
        same(sub.recv().array, array)


def test_random_slices_come_back(connect, same):
    (pub, sub), random = connect("ipc"), np.random.default_rng(1)
    for seed in range(500):
        shape = random.integers(1, 9, random.integers(1, 6))
        array = noise(shape, DTYPES[seed % len(DTYPES)], seed)
        steps = random.choice([-3, -1, 1, 1, 2], len(shape))
        array = array[tuple(slice(None, None, it) for it in steps)].transpose(
            random.permutation(len(shape))
        )
        pub.send(array)
        same(sub.recv().array, array)


def test_odd_memory_comes_back(carry, same):
    records = np.zeros(7, [("tag", "u1"), ("value", "f8"), ("pair", "c8")])
    records["value"], records["pair"] = np.arange(7), np.arange(7) * 1j
    misaligned = np.frombuffer(bytes(range(33)), "i4", offset=1)
    halves = np.arange(12, dtype="f4")[1:11].reshape(2, 5)[:, :4].view("c8")
    for array in [
        records["value"],
        records["pair"],
        misaligned,
        halves,
        np.arange(5, dtype=">i4")[::-1],
    ]:
        same(carry(array).array, array)


def test_numbers_and_lists_are_arrays(carry, same):
    message = carry({"step": 7, "loss": np.float32(0.5), "grid": [[1.0, 2.0]], "done": True})
    assert list(message) == ["step", "loss", "grid", "done"]
    for name, sent in [
        ("step", 7),
        ("loss", np.float32(0.5)),
        ("grid", [[1.0, 2.0]]),
        ("done", True),
    ]:
        same(message[name], np.asarray(sent))


def test_a_message_is_a_mapping_with_metadata(carry, same):
    sent, before = {"image": noise((48, 64, 3), "u1"), "größe ✓": np.ones(7)}, time.time()
    message = carry(sent, {"task": "pick", "reward": np.float32(0.5), "at": np.arange(2)})
    assert message.meta == {"task": "pick", "reward": 0.5, "at": [0, 1]}
    assert (len(message), message.skipped, message.version) == (2, 0, None)
    assert before - 1e-3 <= message.sent_at <= time.time() + 1e-3
    assert "image" in message
    assert message.get("depth") is None
    for name, array in dict(carry(message)).items():
        same(array, sent[name])
    with pytest.raises(KeyError):
        message["depth"]
    with pytest.raises(ValueError, match="2 arrays"):
        _ = message.array


@pytest.mark.parametrize("data", [b"", b"N", b"hello", bytes(range(256)) * 1000], ids=len)
def test_bytes_come_back(carry, data):
    for given in [data, bytearray(data), memoryview(data)]:
        message = carry(given)
        assert message
        assert (message.data, message.buffer, message.meta, len(message)) == (data, data, {}, 0)
    assert carry(memoryview(data)[::-2]).data == data[::-2]
    message = carry(data, {"kind": "jpeg"})
    assert (message.data, message.meta) == (data, {"kind": "jpeg"})


def test_parts_of_tensors_keep_their_address(carry, same):
    message = carry(
        {"a": nd.Rows([5, 2**64 - 1], np.eye(2)), "b": nd.Along([0, -1], 3, np.ones(2))}
    )
    assert message["a"].ids.tolist() == [5, 2**64 - 1]
    same(message["a"].values, np.eye(2))
    assert (message["b"].axes, message["b"].index) == ((0, -1), 3)


def test_metadata_of_another_program_that_is_not_json_leaves_the_arrays_readable(carry):
    message = carry(carry(np.ones(2), "abc").data.replace(b'"abc"', b"\xffabc\xff"))
    with pytest.raises(nd.InvalidError, match="not JSON"):
        _ = message.meta
    assert message.array.tolist() == [1, 1]


@pytest.mark.parametrize(
    "data",
    [
        None,
        "text",
        np.array(["a"]),
        np.array([{}]),
        np.zeros(2, "M8[s]"),
        np.zeros(2, "g"),
        np.ma.zeros(2),
        {1: np.ones(1)},
        {"nested": {"a": np.ones(1)}},
    ],
    ids=repr,
)
def test_what_is_no_array_is_refused_and_nothing_is_sent(connect, data):
    pub, sub = connect("ipc")
    with pytest.raises(TypeError):
        pub.send(data)
    pub.send(b"next")
    assert sub.recv().data == b"next"


def test_an_error_names_the_array(connect):
    with pytest.raises(TypeError, match='"bias"'):
        connect("ipc")[0].send({"weight": np.ones(1), "bias": None})


def test_received_arrays_are_read_only_aligned_views(carry):
    message = carry({"a": np.ones(3, "u1"), "b": np.ones(100_000)})
    for array in message.values():
        assert np.shares_memory(array, np.asarray(message.buffer))
        assert array.ctypes.data % 64 == 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize(("count", "size"), [(20_000, 3), (10_000, 3000), (300, 100_000)])
def test_kept_arrays_stay_unchanged_and_stall_nothing(stream, count, size):
    (pub, sub), kept, reused = stream, [], np.empty(size, "i4")
    for number in range(count):
        reused[:] = number
        pub.send(reused)
        reused[:] = -1
        kept.append(sub.recv().array)
    pub.close()
    sub.close()
    gc.collect()
    assert all((array == number).all() for number, array in enumerate(kept))


def test_a_message_is_copied_into_arrays_of_any_layout(carry, same):
    sent = {"a": noise((30, 20), "f4"), "b": noise((4,), ml_dtypes.bfloat16)}
    out = {"a": np.zeros((20, 30), "f4").T, "b": np.zeros(4, ml_dtypes.bfloat16), "other": None}
    assert carry(sent).copy_to(out) is out
    for name, array in sent.items():
        same(out[name], array)


def test_a_misfit_leaves_all_of_out_alone(carry):
    message, out = carry({"a": np.ones(2), "b": np.ones(3)}), {"a": np.zeros(2)}
    for misfit, cause in [(np.zeros(4), r"f64 \[4\], not f64 \[3\]"), (message["b"], "read-only")]:
        with pytest.raises(ValueError, match=cause):
            message.copy_to({**out, "b": misfit})
    with pytest.raises(ValueError, match='lacks "b"'):
        message.copy_to(out)
    assert not out["a"].any()


@pytest.mark.parametrize(
    "items",
    [
        (np.array([2**60 + 1]), np.array([0.5], "f4")),
        [[np.zeros(1, "i4")], [np.zeros(1, "i8")]],
        (np.array([2**60 + 1]), [0.5]),
        ([2**60 + 1], [0.5]),
        [2**63 + 1, -1],
    ],
)
def test_a_sequence_is_not_stacked_into_another_type(connect, items):
    pub, _ = connect("udp")
    with pytest.raises(TypeError, match="becomes one array"):
        pub.send({"top": items})


def test_a_sequence_of_one_type_is_stacked(connect):
    pub, sub = connect("udp")
    for items in [(np.ones(2, "f4"), np.ones(2, ">f4")), [1, 0.5, 2**60], [np.float32(1), 2], []]:
        pub.send(items)
        np.testing.assert_array_equal(sub.recv().array, np.asarray(items), strict=True)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz"])
def test_8_bit_floats_keep_their_bits(connect, same, name):
    import ml_dtypes

    pub, sub = connect("udp")
    sent = np.arange(256, dtype="u1").view(getattr(ml_dtypes, f"float8_{name}")).reshape(8, 32).T
    pub.send(sent)
    same(sub.recv().array, sent)

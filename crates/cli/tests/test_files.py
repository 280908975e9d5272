"""Files as NumPy and safetensors really write them."""

import gzip
import os
import pickle
import re
import resource
import struct
import subprocess
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def sample(dtype, shape=(3, 4, 5)):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 100, shape) + rng.random(shape)
    if np.dtype(dtype).kind == "c":
        values = values - 2j * values
    return np.asarray(values > 50 if np.dtype(dtype).kind == "b" else values).astype(dtype)


def assert_same(actual, expected):
    assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
    assert np.array_equal(actual, expected)


def test_every_type_order_and_shape_of_npy_arrives(carry):
    arrays = [sample(order + dtype) for dtype in DTYPES for order in "<>"]
    arrays += [np.asfortranarray(array) for array in arrays]
    arrays += [sample("f4", shape) for shape in [(), (0,), (2, 0, 3), (1,) * 32]]
    arrays += [sample("f4", (700, 900)).T, sample(">f8", ())]
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    received = carry(*(f"{number}.npy" for number in range(len(arrays))))
    assert [path.name for path in received] == [f"{n:06}.npy" for n in range(len(arrays))]
    for path, array in zip(received, arrays, strict=True):
        assert_same(np.load(path), array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy_is_read_whatever_the_name(carry, version):
    with open("array", "wb") as file:
        np.lib.format.write_array(file, sample("f4"), version)
    assert_same(np.load(carry("array")[0]), sample("f4"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_keeps_its_names(carry, save):
    arrays = {"a/b": sample(">i4"), "größe": sample("f2").T, "step": sample("i8", ())}
    save("in.npz", **arrays)
    (path,) = carry("in.npz")
    assert path.name == "000000.safetensors"
    received = load_file(path)
    assert received.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(received[name], array)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_a_long_file_is_read_from_a_disk_and_from_a_pipe(ndwire, channel, name):
    array = sample("f4", (1000, 601))
    np.save("a.npy", array)
    np.savez("a.npz", x=array)
    save_file({"x": array}, "a.safetensors")
    sub = ndwire.start("sub", channel, "--count", 2, "--out", "out")
    with subprocess.Popen(["cat", name], stdout=subprocess.PIPE) as cat:
        ndwire.finish(ndwire.start("pub", channel, name, "/dev/stdin", stdin=cat.stdout))
    ndwire.finish(sub)
    for path in Path("out").iterdir():
        assert_same(np.load(path) if name == "a.npy" else load_file(path)["x"], array)


def test_what_safetensors_lacks_goes_to_npz(carry):
    np.savez("a.npz", wave=sample("c16"))
    np.savez("b.npz", __metadata__=sample("u1"))
    first, second = carry("a.npz", "b.npz")
    assert_same(np.load(first)["wave"], sample("c16"))
    assert_same(np.load(second)["__metadata__"], sample("u1"))


def test_safetensors_keeps_bf16_and_its_metadata(carry):
    arrays = {
        "odd": sample("u1", (3,)),
        "half": sample(ml_dtypes.bfloat16),
        "none": sample("f8", (0,)),
    }
    save_file(arrays, "in.safetensors", metadata={"format": "pt"})
    with safe_open(carry("in.safetensors")[0], "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        for name, array in arrays.items():
            assert_same(file.get_tensor(name), array)


def npy_with_header(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()


def test_an_npy_from_python_2_is_read(carry):
    header = "{'descr': u'<f4', 'fortran_order': False, 'shape': (3L, 4L, 5L), }\n"
    Path("old.npy").write_bytes(npy_with_header(header) + sample("f4").tobytes())
    with zipfile.ZipFile("old.npz", "w") as archive:
        archive.write("old.npy")
    first, second = carry("old.npy", "old.npz")
    assert_same(np.load(first), sample("f4"))
    assert_same(load_file(second)["old"], sample("f4"))


def encode_frame(name, meta):
    """One array of two bytes."""
    table = struct.pack("<4BIQ", 6, 1, 0, 0, len(name), 2) + name + bytes(-len(name) % 8)
    head = struct.pack("<4sHHIIQQ", b"\x89NDW", 1, 0, 1, len(meta), 0, len(table)) + table + meta
    return head + bytes(-len(head) % 64) + b"\7\10"


def test_a_saved_message_is_sent_again_with_the_same_metadata(ndwire, channel):
    metas = [
        b'{"loss":NaN,"best":-Infinity}',
        b'{"step":7,"id":123456789012345678901234567890}',
        b'{"task":"pick"}',
        b'{"ndwire.meta":"a field","ndwire.unnamed":"another"}',
        b"{}",
        b"[1,2]",
        b'"text"',
        b"null",
        b"\xff\x00 is not UTF-8",
        b'"' + b"\\n" * (3 << 20) + b'"',
    ]
    # safetensors reserves the last name, so that array goes to a .npz.
    frames = [encode_frame(name, meta) for name in [b"", b"q", b"__metadata__"] for meta in metas]
    for number, frame in enumerate(frames):
        Path(f"{number}.frame").write_bytes(frame)
    sub = ndwire.start("sub", channel, "--count", len(frames), "--out", "saved", "--quiet")
    ndwire.run("pub", channel, *(f"{number}.frame" for number in range(len(frames))), "--raw")
    ndwire.finish(sub)
    saved = sorted(Path("saved").iterdir())
    assert load_file(saved[0])["array"].tolist() == np.load(saved[-2])["__metadata__"].tolist()

    sub = ndwire.start("sub", channel, "--count", len(frames), "--out", "again", "--raw")
    ndwire.run("pub", channel, *saved)
    ndwire.finish(sub)
    for path, frame in zip(sorted(Path("again").iterdir()), frames, strict=True):
        # The first 24 bytes end with the send time.
        is_same = path.read_bytes()[24:] == frame[24:]
        assert is_same, frame[:200]


def trace_file_calls(ndwire, *args):
    """Starts a command, and returns a function that gives its syncs and renames when it ends."""
    calls = "trace=fsync,fdatasync,rename,renameat,renameat2"
    strace = ["strace", "--follow-forks", "--decode-fds=path", "-e", calls, "-o", "calls"]
    process = subprocess.Popen([*strace, ndwire.binary, *map(str, args)], stdout=subprocess.PIPE)
    ndwire.started.append(process)

    def get_calls():
        ndwire.finish(process)
        found = re.findall(r"sync\(\d+<(.*)>|(rename)\w*\(", Path("calls").read_text())
        return [
            rename or re.sub(r"\.partial\w+", "draft", os.path.relpath(path))
            for path, rename in found
        ]

    return get_calls


@pytest.mark.heavy("strace")
def test_a_file_is_synced_before_it_gets_its_name_and_its_directory_after(ndwire, channel, node):
    assert trace_file_calls(ndwire, "keygen", "key")() == ["key", "."]

    ndwire.model(node).create("--from", np.ones(3, "f4"))
    replacement = ["draft", "rename", "."]
    assert trace_file_calls(ndwire, "pull", node, "w", "--out", "w.npy")() == replacement
    threshold = ["--threshold", 5, "--remainder", "kept.npy"]
    assert trace_file_calls(ndwire, "push", node, "w", "w.npy", *threshold)() == replacement

    get_calls = trace_file_calls(ndwire, "follow", node, "w", "--count", 1, "--out", "a/b")
    assert get_calls() == ["a", ".", "a/b/draft", "rename", "a/b"]
    get_calls = trace_file_calls(ndwire, "sub", channel, "--count", 1, "--out", "c")
    ndwire.run("pub", channel, "w.npy")
    assert get_calls() == [".", "c/draft", "rename", "c"]


def test_a_replaced_file_stays_private(ndwire, node):
    model = ndwire.model(node).create("--from", np.ones(3))
    Path("pulled.npy").touch(0o600)
    assert model.pull().tolist() == [1, 1, 1]
    assert Path("pulled.npy").stat().st_mode & 0o777 == 0o600


def write_foreign_files():
    for protocol in [0, 1, 2, 5]:
        Path(f"dict-{protocol}.pkl").write_bytes(pickle.dumps({"w": sample("f4")}, protocol))
    Path("array-0.pkl").write_bytes(pickle.dumps(sample("f4"), 0))
    with zipfile.ZipFile("pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
        archive.writestr("archive/data/0", bytes(4))
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"
    Path("pointer.safetensors").write_text(pointer)
    Path("page.safetensors").write_text("<!DOCTYPE html>\n<html><body>Not found</body></html>")
    Path("weights.npy.gz").write_bytes(gzip.compress(b"weights"))
    Path("empty.safetensors").touch()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((f"dict-{protocol}.pkl", "it is a pickle") for protocol in [0, 1, 2, 5]),
        ("array-0.pkl", "it is a pickle"),
        ("pytorch_model.bin", "it is a pickle"),
        ("pointer.safetensors", "Git LFS pointer"),
        ("page.safetensors", "HTML page"),
        ("weights.npy.gz", "gzip"),
        ("empty.safetensors", "it is empty"),
    ],
)
def test_a_file_of_another_format_is_named_for_what_it_is(ndwire, node, name, cause):
    write_foreign_files()
    for arguments in [("create", "--from", name), ("load", name)]:
        error = ndwire.model(node).fails(*arguments)
        assert name in error and cause in error, error


@pytest.mark.parametrize("extension", ["npy", "npz"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (npy_with_header("{'descr': '<f4', 'shape': " + "[" * 30 + "]" * 30 + "}"), "31 brackets"),
        (npy_with_header("{'descr': '<f4', 'shape': " + "('))'," * 30 + "}"), "31 brackets"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "claims 4294967295 bytes"),
        (
            npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (1073741824,)}"),
            "4294967296 bytes",
        ),
    ],
    ids=["nested", "nested behind strings", "long header", "long array"],
)
def test_a_short_file_cannot_take_much_time_or_memory(ndwire, channel, contents, cause, extension):
    def limit_resources():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    Path("bad.npy").write_bytes(contents)
    with zipfile.ZipFile("bad.npz", "w") as archive:
        archive.write("bad.npy")
    process = ndwire.start("pub", channel, f"bad.{extension}", preexec_fn=limit_resources)
    assert cause in ndwire.finish(process, 1)


def write_bad_files():
    np.save("objects.npy", np.array([{}, None], dtype=object))
    np.savez("objects.npz", fine=sample("f4"), bad=np.array([{}], dtype=object))
    np.save("text.npy", np.array(["a"]))
    np.save("records.npy", np.zeros(2, dtype="i4,f4"))
    np.save("good.npy", sample("f4"))
    good = Path("good.npy").read_bytes()
    Path("short.npy").write_bytes(good[:-1])
    Path("headless.npy").write_bytes(good[:20])
    Path("twice.npy").write_bytes(good * 2)
    Path("empty.npy").write_bytes(b"")
    shaped = "{{'descr': '<f4', 'fortran_order': False, 'shape': {}}}\n".format
    Path("overflow.npy").write_bytes(npy_with_header(shaped((1 << 40, 1 << 40, 1 << 40))))
    Path("nested.npy").write_bytes(npy_with_header(shaped("(" * 20_000)))
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", npy_with_header(shaped((1 << 50,))))
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    np.savez("flipped.npz", x=np.zeros(1000))
    flipped = bytearray(Path("flipped.npz").read_bytes())
    flipped[4000] ^= 1
    Path("flipped.npz").write_bytes(flipped)
    save_file({"x": sample("f4")}, "short.safetensors")
    Path("short.safetensors").write_bytes(Path("short.safetensors").read_bytes()[:-1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("objects.npy", "pickled object array"),
        ("objects.npz", 'array "bad": it holds a pickled object array'),
        ("model.pt", "pickle"),
        ("text.npy", "<U1"),
        ("records.npy", "structured"),
        ("short.npy", "cut short"),
        ("headless.npy", "header"),
        ("twice.npy", "follow its array"),
        ("empty.npy", "not a .npy, .npz or .safetensors file: it is empty; --raw"),
        ("overflow.npy", "overflow"),
        ("nested.npy", "header"),
        ("huge.npz", "no memory"),
        ("flipped.npz", "checksum"),
        ("short.safetensors", "incomplete"),
        ("missing.npy", "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_cause_before_anything_is_sent(ndwire, channel, name, cause):
    write_bad_files()
    error = ndwire.fails("pub", channel, "good.npy", name)
    assert name in error and cause in error, error

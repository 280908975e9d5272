"""Checkpoints, buffers, seeds and small floats, from the command line."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file


def write_safetensors(path, dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)


def read_safetensors(path):
    content = Path(path).read_bytes()
    header_end = 8 + struct.unpack_from("<Q", content)[0]
    entry = json.loads(content[8:header_end])["w"]
    return entry["dtype"], entry["shape"], content[header_end:]


def test_load_takes_a_rule_and_an_updater_and_push_takes_buffers(model):
    save_file({"w": np.zeros(1, "f4"), "mean": np.zeros(1, "f4")}, "plain.safetensors")
    assert "--lr needs --rule" in model.fails("load", "plain.safetensors", "--lr", 0.5)
    training = [
        "--rule",
        "sgd",
        "--lr",
        0.5,
        "--momentum",
        0.9,
        "--updater",
        "sync",
        "--workers",
        2,
    ]
    model.run("load", "plain.safetensors", *training)
    for worker in [0, 1]:
        np.savez("buffers.npz", mean=np.full(1, 7 + worker, "f4"))
        model.run("push", {"w": np.ones(1, "f4")}, "--buffers", "buffers.npz", "--worker", worker)
    assert model.pull_all() == {"w": -0.5, "mean": 7}

    model.run("save", "values.safetensors", "--no-optimizer-state")
    assert load_file("values.safetensors") == {"w": -0.5, "mean": 7}


def test_create_shows_the_learning_rate_in_force(model):
    flags = ["--shape", 1, "--rule", "sgd", "--lr", 0.5]
    model.create(*flags).run("set-lr", 0)
    assert "lr=0.0" in model.run("create", *flags)


def test_random_values_depend_on_the_models_name_unless_a_seed_is_given(ndwire, node):
    def pull_initial_values(name, *seed):
        return ndwire.model(node, name).create("--shape", 4, "--init", "normal", *seed).pull()

    assert (pull_initial_values("users") != pull_initial_values("items")).all()
    assert (pull_initial_values("a", "--seed", 0) == pull_initial_values("b", "--seed", 0)).all()


@pytest.mark.parametrize(
    ("dtype", "row_len"),
    [("F8_E4M3", 6), ("F8_E8M0", 6), ("F4", 12), ("F6_E2M3", 8), ("F6_E3M2", 8)],
)
def test_small_floats_keep_their_type_shape_and_bits(ndwire, node, carry, dtype, row_len):
    expected = (dtype, [2, row_len], bytes(range(244, 256)))
    write_safetensors("zeros.safetensors", dtype, [2, row_len], bytes(12))
    write_safetensors("in.safetensors", *expected)
    model = ndwire.model(node).create("--from", "zeros.safetensors")
    model.run("set", "in.safetensors")
    model.run("pull", "--out", "pulled.safetensors")
    for path in ["pulled.safetensors", *carry("in.safetensors")]:
        assert read_safetensors(path) == expected


def test_packed_rows_that_end_inside_a_byte_are_refused(ndwire, node):
    write_safetensors("odd.safetensors", "F4", [2, 3], bytes(3))
    assert "last axis" in ndwire.model(node).fails("load", "odd.safetensors")

"""serve, create, push, pull, follow and status."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file


def pulled(ndwire, node, *flags):
    ndwire.run("pull", node, "w", "--out", "pulled.npy", *flags)
    return np.load("pulled.npy").tolist()


def test_a_follower_gets_the_current_version_and_then_each_pass(ndwire, node):
    np.save("ones.npy", np.ones((2, 2), "f4"))
    ndwire.run("create", node, "w", "--shape", "2,2", "--updater", "sync", "--workers", 2)
    follower = ndwire.start("follow", node, "w", "--count", 2, "--out", "out", "--json")
    assert json.loads(follower.stdout.readline())["version"] == 0
    ndwire.run("push", node, "w", "ones.npy", "--worker", 0)
    assert pulled(ndwire, node) == [[0, 0], [0, 0]]
    waiting = ndwire.fails("pull", node, "w", "--out", "x.npy", "--worker", 0, "--timeout", 1)
    assert "worker 1" in waiting and not Path("x.npy").exists()
    (model,) = ndwire.json("status", node)["nodes"][0]["models"]
    assert (model["version"], model["followers"], model["figures"]["pushed"]) == (0, 1, [0])

    ndwire.run("push", node, "w", "ones.npy", "--worker", 1)
    ndwire.finish(follower)
    assert [np.load(f"out/{name}").sum() for name in sorted(os.listdir("out"))] == [0, 8]
    assert '"w": version 1' in ndwire.run("status", node)


def test_rows_and_sub_tensors_change_only_their_part(ndwire, node):
    ndwire.run("create", node, "w", "--shape", "6,2", "--dtype", "int32")
    np.save("rows.npy", np.array([[1, 2], [3, 4]], "i4"))
    np.save("column.npy", np.full(6, 10, "i4"))
    ndwire.run("push", node, "w", "rows.npy", "--rows", "5,2")
    ndwire.run("push", node, "w", "column.npy", "--along", "-2", "--index", 1)
    assert pulled(ndwire, node) == [[0, 10], [0, 10], [3, 14], [0, 10], [0, 10], [1, 12]]


def test_one_of_several_tensors_is_picked_by_name(ndwire, node):
    np.savez("start.npz", a=np.array([1.0]), b=np.array([2, 3]))
    np.save("step.npy", np.array([10, 10]))
    ndwire.run("create", node, "w", "--from", "start.npz")
    assert '["a", "b"]' in ndwire.fails("push", node, "w", "step.npy")
    ndwire.run("push", node, "w", "step.npy", "--tensor", "b")
    assert "--tensor" in ndwire.fails("pull", node, "w", "--out", "all.npy")
    assert pulled(ndwire, node, "--tensor", "b") == [12, 13]
    ndwire.run("pull", node, "w", "--out", "all.npz")
    assert {name: it.tolist() for name, it in np.load("all.npz").items()} == {
        "a": [1],
        "b": [12, 13],
    }
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_the_only_rows_of_a_file_take_the_name_that_is_given(ndwire, node):
    np.savez("rows.npz", **{"array.ids": np.array([70]), "array": np.array([[1, 2]])})
    ndwire.run("create", node, "w", "--from", "rows.npz", "--table", "--tensor", "users")
    assert pulled(ndwire, node, "--tensor", "users", "--rows", 70) == [[1, 2]]


def test_a_refused_push_names_both_sides_and_changes_nothing(ndwire, node):
    ndwire.run("create", node, "w", "--shape", "2")
    np.save("long.npy", np.ones(3, "f4"))
    np.save("doubles.npy", np.ones(2))
    assert "f32 [2], but the update is f32 [3]" in ndwire.fails("push", node, "w", "long.npy")
    assert "f32 [2], but the update is f64 [2]" in ndwire.fails("push", node, "w", "doubles.npy")
    assert 'no model "v"; the node has ["w"]' in ndwire.fails("push", node, "v", "long.npy")
    assert "f32 [2], not f32 [3]" in ndwire.fails("create", node, "w", "--shape", "3")
    assert pulled(ndwire, node) == [0, 0]


def test_a_node_that_is_not_there_is_named(ndwire, address):
    assert address in ndwire.fails("status", address, "--timeout", 0.2)


def test_a_node_says_that_it_is_in_memory_and_stops_in_order(ndwire, address):
    node = ndwire.start("serve", "--listen", address)
    assert "in memory only" in node.stdout.readline()
    assert "in use" in ndwire.fails("serve", "--listen", address)
    node.send_signal(signal.SIGTERM)
    ndwire.finish(node)


@pytest.mark.heavy("a download of 90 MB")
def test_real_weights_go_through_a_stream_and_through_a_node(ndwire, node, carry):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    weights = load_file(path)

    def assert_is_times(file, factor):
        received = load_file(file)
        assert received.keys() == weights.keys() and len(weights) > 100
        for name, tensor in weights.items():
            np.testing.assert_array_equal(received[name], tensor * factor, strict=True)

    assert_is_times(carry(path)[0], 1)
    ndwire.run("create", node, "minilm", "--from", path)
    follower = ndwire.start("follow", node, "minilm", "--count", 2, "--out", "versions")
    follower.stdout.readline()
    ndwire.run("push", node, "minilm", path)
    ndwire.finish(follower)
    assert_is_times("versions/000000.safetensors", 1)
    assert_is_times("versions/000001.safetensors", 2)

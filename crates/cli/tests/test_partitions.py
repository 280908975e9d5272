"""Models that lie on several nodes: lists of nodes, blocks, tables and initial values."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

MATRIX = np.arange(35, dtype="f4").reshape(5, 7)


def assert_same(values, expected):
    np.testing.assert_array_equal(values, expected, strict=True)


def rows_by_id(arrays, name):
    return dict(zip(arrays[f"{name}.ids"].tolist(), arrays[name].tolist(), strict=True))


def test_the_order_of_the_list_does_not_matter(ndwire, nodes, model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    a, b, c = nodes.split(",")
    ndwire.model(f"{c},udp://{a}, {b}").run("push", MATRIX)
    assert_same(ndwire.model(f"{b},{c},{a}").pull(), 2 * MATRIX)


def test_a_list_that_lacks_a_node_or_has_one_twice_is_refused(ndwire, nodes, model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    a, b, c = nodes.split(",")
    for command in [("push", MATRIX), ("pull", "--out", "x.npy"), ("drop",)]:
        assert f"lacks {b}" in ndwire.model(f"{a},{c}").fails(*command)
        assert "the same node" in ndwire.model(f"{nodes},udp://{a}").fails(*command)
    assert "the same node" in ndwire.model(f"{a},{a}", "v").fails("create", "--shape", 2)
    assert_same(model.pull(), MATRIX)


@pytest.mark.parametrize(("blocks", "count"), [("1,1", 35), ("2,3", 9), ("5,2", 4), ("9,9", 1)])
def test_blocks_go_evenly_round_the_nodes(model, blocks, count):
    model.create("--from", MATRIX, "--blocks", blocks)
    shares = [it["partitions"] for it in model.status()]
    assert sum(shares) == count and max(shares) - min(shares) <= 1
    assert_same(model.pull(), MATRIX)


@pytest.mark.parametrize("shape", [(300, 100), (1, 30_000), (30_000,)])
def test_a_large_tensor_is_spread_without_being_asked(model, shape):
    values = np.random.default_rng(1).random(shape, "f4")
    model.create("--from", values)
    assert [it["bytes"] for it in model.status()] == [40_000] * 3
    assert_same(model.pull(), values)


def test_a_small_tensor_stays_whole(model):
    model.create("--from", MATRIX)
    assert [it["bytes"] for it in model.status() if it["bytes"]] == [MATRIX.nbytes]


def test_parts_are_stitched_in_the_order_asked_for(model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    assert_same(model.pull("--rows", "4,0,4"), MATRIX[[4, 0, 4]])
    assert_same(model.pull("--columns", "6,1,3"), MATRIX[:, [6, 1, 3]])
    assert_same(model.pull("--elements", "4,6,0,0,2,3"), MATRIX[[4, 0, 2], [6, 0, 3]])
    assert_same(model.pull("--rows", ""), MATRIX[:0])


def test_sub_tensors_span_their_axes(model):
    cube = np.fromfunction(lambda i, j, k: 100 * i + 10 * j + k, (2, 3, 4), dtype="i4")
    model.create("--from", cube, "--blocks", "1,5")
    assert_same(model.pull("--along", "1,0", "--index", 1), cube[:, :, 1])
    assert_same(model.pull("--along", "-1,0", "--index", 1), cube[:, 1, :])
    assert_same(model.pull("--along", 1, "--index", 6), cube[1, :, 2])
    model.run("push", np.ones((2, 4), "i4"), "--along", "0,2", "--index", 2)
    cube[:, 2, :] += 1
    assert_same(model.pull(), cube)


def test_pushed_rows_reach_their_nodes_and_repeats_add_up(model):
    model.create("--shape", "5,7", "--blocks", "2,3")
    model.run("push", MATRIX[:3], "--rows", "4,1,4")
    model.run("push", {"w": MATRIX[3:], "w.ids": np.array([2, 1])})
    expected = np.zeros_like(MATRIX)
    np.add.at(expected, [4, 1, 4, 2, 1], MATRIX)
    assert_same(model.pull(), expected)


def test_a_row_beyond_the_last_changes_no_node(model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    assert "row 5 is beyond" in model.fails("push", MATRIX[:3], "--rows", "0,3,5")
    assert_same(model.pull(), MATRIX)


def test_a_table_makes_rows_for_any_ids(model):
    model.create("--table", "--shape", 2, "--tensor", "e", "--init", "constant:1")
    assert model.pull_all()["e"].shape == (0, 2)
    model.run("push", np.array([[1, 2], [3, 4]], "f4"), "--rows", f"{2**64 - 1},0")
    model.run("push", {"e": np.full((2, 2), 10, "f4"), "e.ids": np.array([-1, 2**40])})
    assert rows_by_id(model.pull_all(), "e") == {2**64 - 1: [12, 13], 0: [4, 5], 2**40: [11, 11]}
    assert model.pull_all("--rows", "99,0")["e"].tolist() == [[1, 1], [4, 5]]
    assert "names no rows" in model.fails("push", np.ones((1, 2), "f4"))
    assert "a table's ids" in model.fails("pull", "--out", "table.npy")


def test_clustered_ids_spread_over_the_nodes(model):
    model.create("--table", "--from", {"e": np.ones((3000, 1)), "e.ids": np.arange(3000) * 3})
    shares = [it["table_rows"] for it in model.status()]
    assert sum(shares) == 3000 and min(shares) > 850


@pytest.mark.parametrize("file", ["table.npz", "table.safetensors"])
@pytest.mark.parametrize("name", ["", "e"])
def test_a_pulled_table_makes_the_same_table_elsewhere(ndwire, node, model, file, name):
    ids = [9, 2**63, 0, 77, 5]
    model.create("--table", "--shape", 7, "--tensor", name)
    model.run("push", MATRIX, "--rows", ids)
    model.run("pull", "--out", file)
    copy = ndwire.model(node).create("--from", file, "--table")
    copy.run("push", file)
    expected = dict(zip(ids, (2 * MATRIX).tolist(), strict=True))
    assert rows_by_id(copy.pull_all(), name or "array") == expected


def test_a_follower_of_a_table_saves_its_ids(ndwire, model):
    model.create("--table", "--shape", 7, "--tensor", "e")
    follower = model.start("follow", "--count", 2, "--out", "out")
    follower.stdout.readline()
    model.run("push", MATRIX[:2], "--rows", "8,3")
    ndwire.finish(follower)
    saved = rows_by_id(load_file("out/000001.safetensors"), "e")
    assert saved == {8: MATRIX[0].tolist(), 3: MATRIX[1].tolist()}


@pytest.mark.parametrize(
    ("init", "mean", "std"),
    [
        ("zeros", 0, 0),
        ("constant:-2.5", -2.5, 0),
        ("uniform:-1,3", 1, 4 / 12**0.5),
        ("normal:5,0.5", 5, 0.5),
        ("xavier-uniform", 0, (2 / 250) ** 0.5),
        ("xavier-normal", 0, (2 / 250) ** 0.5),
        ("kaiming-uniform", 0, (2 / 50) ** 0.5),
        ("kaiming-normal", 0, (2 / 50) ** 0.5),
    ],
)
def test_initial_values_are_the_same_on_one_node_and_on_three(ndwire, node, model, init, mean, std):
    flags = ("--shape", "200,50", "--init", init)
    values = model.create(*flags, "--seed", 3, "--blocks", "7,9").pull()
    assert_same(values, ndwire.model(node).create(*flags, "--seed", 3).pull())
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=std * 0.04)
    other = ndwire.model(node, "v").create(*flags, "--seed", 4).pull()
    assert np.array_equal(values, other) == (std == 0)


def test_new_rows_of_a_table_are_the_same_on_one_node_and_on_three(ndwire, node, model):
    flags = ("--table", "--shape", 4, "--init", "normal")
    values = model.create(*flags).pull("--rows", "5,1000,2")
    assert_same(values[::-1], ndwire.model(node).create(*flags).pull("--rows", "2,1000,5"))
    assert len(np.unique(values)) == 12


def test_a_dropped_name_is_free_for_another_model(model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    follower = model.start("follow")
    follower.stdout.readline()
    model.run("drop")
    assert '"w"' in model.ndwire.finish(follower, status=1)
    assert model.status() == []
    assert 'no model "w"' in model.fails("drop")
    assert model.json("create", "--shape", 2, "--dtype", "i8")["created"]
    assert_same(model.pull(), np.zeros(2, "i1"))


def test_one_of_several_creates_at_once_wins_with_all_its_values(ndwire, nodes):
    lists = [",".join(np.roll(nodes.split(","), turn)) for turn in range(6)]
    files = [f"{turn}.npy" for turn in range(6)]
    for turn, file in enumerate(files):
        np.save(file, np.full((300, 100), turn, "f4"))
    rivals = [
        ndwire.start("create", servers, "w", "--from", file, "--json")
        for servers, file in zip(lists, files, strict=True)
    ]
    has_won = [json.loads(ndwire.finish(it))["created"] for it in rivals]
    assert has_won.count(True) == 1
    assert_same(ndwire.model(nodes).pull(), np.load(files[has_won.index(True)]))


def test_a_later_create_must_agree_with_the_first(model):
    model.create("--from", MATRIX, "--rule", "sgd")
    assert not model.json("create", "--shape", "5,7", "--rule", "sgd")["created"]
    assert "adam" in model.fails("create", "--shape", "5,7", "--rule", "adam")
    assert "f64" in model.fails("create", "--shape", "5,7", "--rule", "sgd", "--dtype", "f64")
    assert_same(model.pull(), MATRIX)


def test_a_relay_serves_reads_and_forwards_updates(ndwire, nodes, model):
    model.create("--from", MATRIX, "--blocks", "2,3")
    relayed = ndwire.model(ndwire.serve("--relay", nodes))
    assert_same(relayed.pull(), MATRIX)
    follower = relayed.start("follow", "--count", 2, "--out", "out")
    follower.stdout.readline()
    relayed.run("push", MATRIX)
    ndwire.finish(follower)
    for values in (np.load("out/000001.npy"), model.pull(), relayed.pull()):
        assert_same(values, 2 * MATRIX)
    assert float(relayed.run("aggregate", "sum")) == 2 * MATRIX.sum()
    assert f"a relay of {nodes}" in ndwire.run("status", relayed.servers)


def test_a_worker_keeps_its_id_through_a_relay(ndwire, nodes, model):
    model.create("--shape", "5,7", "--blocks", "2,3", "--updater", "sync", "--workers", 2)
    relayed = ndwire.model(ndwire.serve("--relay", nodes))
    relayed.run("push", MATRIX, "--worker", 0)
    assert model.json("push", MATRIX, "--worker", 0, "--pass", 0)["ignored"]
    model.run("push", MATRIX, "--worker", 1)
    assert_same(relayed.pull("--worker", 0), 2 * MATRIX)


@pytest.mark.parametrize(("scheme", "shared"), [("", 1), ("udp://", 0)])
def test_a_local_node_is_reached_through_shared_memory_unless_udp_is_named(
    ndwire, node, scheme, shared
):
    assert f"1 connection ({shared} in shared memory)" in ndwire.run("status", scheme + node)


@pytest.mark.parametrize(
    "flags",
    [("--nodes", 1), ("--nodes", 2, "--workers", 2, "--hashed", "--rule", "adam", "--udp")],
    ids=["one node", "two nodes"],
)
def test_the_benchmark_reports_dense_rounds_and_row_batches(ndwire, flags):
    sizes = ("--size", "128KiB", "--rows", 5000, "--columns", 4, "--batch", 32)
    report = ndwire.json("bench", "params", *sizes, "--duration", "50ms", *flags)
    parts = [report["dense"], report["rows"]["pull"], report["rows"]["push"]]
    assert [it["size"] for it in parts] == [128 << 10, 512, 512]
    assert all(it["count"] > 0 and 0 < it["p50_us"] <= it["p99_us"] for it in parts)


def test_the_benchmark_leaves_no_model_on_given_nodes(ndwire, nodes):
    sizes = ("--size", 64, "--rows", 100, "--batch", 4, "--duration", "10ms")
    assert "dense rounds" in ndwire.run("bench", "params", nodes, *sizes)
    assert [it["models"] for it in ndwire.json("status", nodes)["nodes"]] == [[]] * 3

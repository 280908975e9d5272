"""When versions are published, who may push, and how updates are made smaller."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

SPREAD = ("--shape", 6, "--blocks", "1,1")
ONES = np.ones(6, "f4")


def sync(workers):
    return (*SPREAD, "--updater", "sync", "--workers", workers)


def published(model, *flags):
    """The version, and the value that all its elements have."""
    version = model.json("pull", "--out", "published.npy", *flags)["version"]
    (value,) = np.unique(np.load("published.npy"))
    return version, value


def would_wait(model, worker):
    return model.fails("pull", "--out", "never.npy", "--worker", worker, "--timeout", 1)


def test_async_publishes_every_update(model):
    model.create(*SPREAD)
    for count in (1, 2):
        model.run("push", ONES)
        assert published(model) == (count, count)


@pytest.mark.parametrize(("rule", "value"), [("add", 14), ("mean", 12), ("set", 3)])
def test_sync_applies_its_rule_when_each_worker_has_pushed(model, rule, value):
    model.create(*sync(2), "--rule", rule, "--init", "constant:10")
    model.run("push", ONES, "--worker", 0)
    assert published(model) == (0, 10)
    model.run("push", 3 * ONES, "--worker", 1)
    assert published(model) == (1, value)
    assert [it["version"] for it in model.status()] == [1, 1, 1]


def test_a_second_push_belongs_to_the_next_pass(ndwire, model):
    model.create(*sync(2))
    assert [model.json("push", it * ONES, "--worker", 0)["pass"] for it in (1, 10)] == [0, 1]
    waiting = model.start("aggregate", "max", "--worker", 0)
    model.run("push", ONES, "--worker", 1)
    assert published(model, "--worker", 1) == (1, 2)
    model.run("push", ONES, "--worker", 1)
    assert float(ndwire.finish(waiting)) == 13


def test_a_push_for_a_pass_counts_once(model):
    model.create(*sync(1))
    flags = ("--worker", 5, "--pass", 0)
    assert [model.json("push", ONES, *flags)["ignored"] for _ in range(2)] == [False, True]
    assert "is 1, not 2" in model.fails("push", ONES, "--worker", 5, "--pass", 2)
    assert published(model) == (1, 1)


def test_sync_takes_pushes_from_its_workers_only(model):
    model.create(*sync(1))
    assert "--worker" in model.fails("push", ONES)
    model.run("push", ONES, "--worker", 7)
    assert "8 is not one of them" in model.fails("push", ONES, "--worker", 8)


def test_leave_closes_the_pass_and_join_opens_a_seat_again(model):
    model.create(*sync(2))
    for worker in (0, 1, 0):
        model.run("push", ONES, "--worker", worker)
    model.run("leave", "--worker", 1)
    assert published(model) == (2, 3)
    assert "must join" in model.fails("push", ONES, "--worker", 1)
    assert model.json("join", "--worker", 1)["next_pass"] == 2
    model.run("push", ONES, "--worker", 0)
    assert published(model) == (2, 3)
    model.run("push", ONES, "--worker", 1, "--pass", 2)
    assert published(model) == (3, 5)


def test_patience_leaves_a_missing_worker_out(model):
    model.create(*sync(2), "--patience", "50ms")
    model.run("push", ONES, "--worker", 0)
    assert published(model, "--worker", 0) == (1, 1)


def test_softsync_counts_updates_from_anyone(model):
    model.create(*SPREAD, "--updater", "softsync", "--updates", 3)
    for expected in [(0, 0), (0, 0), (1, 3), (1, 3)]:
        model.run("push", ONES, "--worker", 0)
        assert published(model) == expected


def test_softsync_divides_an_update_by_its_staleness(model):
    model.create(*SPREAD, "--updater", "softsync", "--updates", 1, "--scale-by-staleness")
    for _ in range(4):
        model.run("push", ONES)
    model.run("push", ONES, "--basis", 0)
    assert published(model) == (5, 4.25)


def test_timed_publishes_only_what_was_pushed(ndwire, model):
    model.create(*SPREAD, "--updater", "timed", "--every", "20ms")
    model.run("push", ONES)
    ndwire.wait_until(lambda: published(model) == (1, 1))
    assert "timed out" in model.fails("follow", "--count", 2, "--timeout", 0.5)
    assert published(model) == (1, 1)


def test_timed_holds_an_update_until_its_time(model):
    model.create(*SPREAD, "--updater", "timed", "--every", "1h")
    model.run("push", ONES)
    assert published(model) == (0, 0)


def test_ssp_holds_back_a_reader_that_is_too_far_ahead(model):
    model.create(*SPREAD, "--updater", "ssp", "--workers", 2, "--staleness", 1)
    for worker in (1, 0, 0):
        model.run("push", ONES, "--worker", worker)
    assert published(model, "--worker", 0) == (3, 3)
    model.run("push", ONES, "--worker", 0)
    assert "worker 1" in would_wait(model, 0)
    model.run("push", ONES, "--worker", 1)
    assert published(model, "--worker", 0) == (5, 5)


def test_a_new_learning_rate_holds_for_the_open_pass_on_every_node(model):
    model.create(*sync(2), "--rule", "sgd", "--lr", 1)
    model.run("push", ONES, "--worker", 0)
    model.run("set-lr", 0.25)
    model.run("push", ONES, "--worker", 1)
    assert published(model) == (1, -0.25)
    assert [it["learning_rate"] for it in model.status()] == [0.25] * 3
    assert "learning rate -0.001" in model.fails("set-lr", "-1e-3")


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_a_push_that_is_not_finite_names_its_worker_and_reaches_no_node(model, poison):
    model.create(*sync(1))
    refusal = model.fails("push", np.array([1, 1, 1, 1, poison, 1], "f4"), "--worker", 3)
    assert "worker 3 sent NaN or infinity" in refusal
    assert model.json("push", ONES, "--worker", 3)["pass"] == 0
    assert published(model) == (1, 1)


def test_a_model_can_allow_what_is_not_finite(model):
    values = np.array([1, np.nan, np.inf, 0, 0, 0], "f4")
    model.create(*SPREAD, "--allow-non-finite").run("push", values)
    np.testing.assert_array_equal(model.pull(), values)
    assert model.json("aggregate", "sum")["value"] == "NaN"


@pytest.mark.parametrize(("encoding", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", "f2")])
def test_an_encoding_rounds_to_half_floats(model, encoding, dtype):
    values = np.random.default_rng(4).normal(size=6).astype("f4")
    model.create(*SPREAD).run("push", values, "--encoding", encoding)
    np.testing.assert_array_equal(model.pull(), values.astype(dtype).astype("f4"), strict=True)


def test_a_value_too_large_for_f16_does_not_become_infinity(model):
    assert "infinity" in model.create(*SPREAD).fails("push", 1e6 * ONES, "--encoding", "f16")


def test_a_threshold_sends_signs_and_keeps_the_rest(model):
    values, signs = np.array([1, 2, 0, 0, -1, -1], "f4"), np.array([1, 1, 0, 0, -1, -1], "f4")
    model.create(*SPREAD).run("push", values, "--threshold", 0.001, "--remainder", "rest.npy")
    np.testing.assert_array_equal(model.pull(), signs * 0.001, strict=True)
    np.testing.assert_array_equal(np.load("rest.npy"), values - signs * 0.001, strict=True)


def test_the_remainder_carries_over_to_the_next_push(model):
    model.create(*SPREAD)
    for value, rest in [(0, 0.375), (0, 0.75), (1, 0.125)]:
        model.run("push", 0.375 * ONES, "--threshold", 1, "--remainder", "rest.npy")
        assert (published(model)[1], *np.unique(np.load("rest.npy"))) == (value, rest)


def test_a_push_that_does_not_count_leaves_the_remainder_alone(model):
    flags = ("--threshold", 1, "--remainder", "rest.npy")
    model.create(*sync(1)).run("push", 1.5 * ONES, *flags, "--worker", 0)
    before = Path("rest.npy").read_bytes()
    model.run("push", 0.25 * ONES, *flags, "--worker", 0, "--pass", 0)
    model.fails("push", 0.25 * ONES, *flags, "--worker", 1)
    assert Path("rest.npy").read_bytes() == before


def test_the_remainder_of_a_table_is_kept_by_id(model):
    model.create("--table", "--shape", 1)
    flags = ("--threshold", 1, "--remainder", "rest.npz")
    for rows in ("7,900", "3,7"):
        model.run("push", np.full((2, 1), 0.5, "f4"), "--rows", rows, *flags)
    assert model.pull("--rows", "3,7,900").tolist() == [[0], [1], [0]]

"""What a user is told about wrong flags and files."""

import numpy as np
import pytest

USAGE, REFUSED = 2, 1


@pytest.mark.parametrize(
    ("flags", "status", "advice"),
    [
        ("", USAGE, "--from <FILE>|--shape"),
        ("--shape -1,3", USAGE, '"-1" is not a number that this list can have'),
        ("--shape 2x3", USAGE, '"2x3" is not a number'),
        ("--shape 2,,3", USAGE, "a number is missing"),
        ("--shape 99999999999,99999999999", REFUSED, "overflows"),
        ("--shape 9999999,9999999", REFUSED, "of at most"),
        ("--shape 2 --dtype f8", USAGE, "the types are bool"),
        ("--shape 2 --blocks 1", REFUSED, "ROWS,COLUMNS"),
        ("--shape 2 --blocks 0,1", REFUSED, "must have rows and columns"),
        ("--shape 2 --init constant", REFUSED, "constant:VALUE"),
        ("--shape 2 --init normal --dtype i32", REFUSED, "need real floats"),
        ("--shape 2 --workers 2", REFUSED, "--workers needs --updater sync or ssp"),
        ("--shape 2 --updater sync", REFUSED, "--updater sync needs --workers"),
        ("--shape 2 --updater sync --workers 0", USAGE, "from 1 to"),
        ("--shape 2 --updater ssp --workers 2", REFUSED, "needs --staleness"),
        ("--shape 2 --lr 0.1", REFUSED, "--lr needs --rule sgd or"),
        ("--shape 2 --rule adam --momentum 0.9", REFUSED, "needs --rule sgd or rmsprop"),
        ("--shape 2 --rule adam --lr -1e-3", REFUSED, "lr must be finite and at least 0"),
        ("--shape 2 --rule adam --betas nan,0.9", USAGE, "two finite numbers"),
        ("--shape 2 --rule sgd --nesterov", REFUSED, "needs a momentum"),
        ("--from row.npy --table", REFUSED, "NAME.ids beside NAME"),
        ("--from row.npy --init normal", REFUSED, "new rows of a --table"),
        ("--from short.npz --table", REFUSED, '"e.ids" does not fit'),
    ],
)
def test_a_wrong_create_says_why_and_makes_nothing(ndwire, node, flags, status, advice):
    np.save("row.npy", np.ones(3))
    np.savez("short.npz", **{"e": np.ones((2, 3)), "e.ids": np.array([1])})
    model = ndwire.model(node)
    assert advice in model.fails("create", *flags.split(), status=status)
    assert model.status() == []


@pytest.mark.parametrize(
    ("command", "status", "advice"),
    [
        ("push row.npy --rows -1", USAGE, "invalid value '-1' for '--rows"),
        ("push row.npy --along 1", USAGE, "--index"),
        ("push all.npy --pass 0", USAGE, "--worker"),
        ("push all.npy --threshold 1", USAGE, "--remainder"),
        ("push all.npy --threshold -1 --remainder r.npy", REFUSED, "above 0"),
        ("push all.npy --threshold 1 --remainder row.npy", REFUSED, "row.npy is not a remainder"),
        ("pull --out --json", USAGE, "a value is required"),
        ("pull --out x.npy --columns 3", REFUSED, "beyond its 3 columns"),
        ("pull --out x.npy --elements 1,2,3", REFUSED, "a column for each row"),
        ("pull --out x.npy --along 0 --index 3", REFUSED, "beyond its 3 sub-tensors"),
        ("set all.npy --op pow", USAGE, "possible values: set, add"),
        ("save w.npy", REFUSED, "use pull --out w.npy"),
        ("load all.npy", REFUSED, "use create --from all.npy"),
        ("set-lr 0.1", REFUSED, "has no learning rate"),
        ("aggregate mean", USAGE, "possible values: sum"),
        ("aggregate dot --rows 1", REFUSED, "needs two --rows"),
        ("apply sqr", USAGE, "sqrt"),
        ("apply clip 1", USAGE, "<HIGH>"),
        ("apply abs 1", USAGE, "unexpected argument '1'"),
        ("apply fill one", USAGE, "not a number"),
        ("apply fill 1e39", REFUSED, "f32 cannot hold"),
        ("apply fill 1 --seed 2", REFUSED, "--seed is for"),
        ("apply pow 1j", REFUSED, "not a real number"),
        ("apply eye --rows 1", REFUSED, "eye takes no flags that select"),
        ("apply copy 0 2", REFUSED, "beyond its 2 rows"),
    ],
)
def test_a_wrong_command_says_why_and_changes_nothing(ndwire, node, command, status, advice):
    np.save("row.npy", np.ones(3, "f4"))
    np.save("all.npy", np.ones((2, 3), "f4"))
    model = ndwire.model(node).create("--shape", "2,3")
    assert advice in model.fails(*command.split(), status=status)
    assert [it["version"] for it in model.status()] == [0]


@pytest.mark.parametrize(
    ("text", "shape"),
    [("(2, 3)", (2, 3)), ("(2,)", (2,)), ("[2 3]", (2, 3)), ("()", ()), ("", ()), ("0,3", (0, 3))],
)
def test_a_list_is_read_as_python_and_numpy_print_it(ndwire, node, text, shape):
    assert ndwire.model(node).create("--shape", text).pull().shape == shape


def test_elements_may_be_given_as_pairs(ndwire, node):
    model = ndwire.model(node).create("--from", np.arange(6).reshape(2, 3))
    assert model.pull("--elements", [(1, 2), (0, 1)]).tolist() == [5, 1]

"""aggregate, apply and set, on a tensor that is cut over three nodes."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

# Quarters add up exactly in any order, and include zeros and halves to round.
VALUES = np.random.default_rng(2).integers(-12, 13, (5, 7)) / 4
OTHER = np.random.default_rng(3).integers(1, 9, (5, 7)) / 4
SELECTIONS = [
    ((), np.s_[:]),
    (("--rows", "4,1"), np.s_[[4, 1]]),
    (("--columns", "6,2"), np.s_[:, [6, 2]]),
    (("--elements", "4,6,0,1"), np.s_[[4, 0], [6, 1]]),
    (("--along", 0, "--index", 3), np.s_[:, 3]),
]
STATISTICS = {
    "sum": np.sum,
    "asum": lambda it: np.abs(it).sum(),
    "min": np.min,
    "max": np.max,
    "amin": lambda it: np.abs(it).min(),
    "amax": lambda it: np.abs(it).max(),
    "nnz": np.count_nonzero,
    "nrm2": np.linalg.norm,
}
MAPPINGS = {
    "fill -1e-3": lambda it: np.full_like(it, -1e-3),
    "scale -2": lambda it: -2 * it,
    "abs": np.abs,
    "sign": np.sign,
    "clip -.5 1": lambda it: np.clip(it, -0.5, 1),
    "clip -inf -1e-3": lambda it: np.minimum(it, -1e-3),
    "round": np.round,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "pow -3": lambda it: it**-3,
    "soft-threshold 0.75": lambda it: np.sign(it) * np.maximum(np.abs(it) - 0.75, 0),
    "init constant:7": lambda it: np.full_like(it, 7),
}
OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}


@pytest.fixture
def matrix(model):
    return model.create("--from", VALUES, "--blocks", "2,2")


def assert_has(model, expected):
    np.testing.assert_allclose(model.pull(), expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("name", STATISTICS)
def test_an_aggregate_prints_the_number_alone(matrix, name):
    for flags, where in SELECTIONS:
        expected = STATISTICS[name](VALUES[where])
        assert float(matrix.run("aggregate", name, *flags)) == pytest.approx(expected, rel=1e-14)


def test_two_rows_have_a_dot_product_and_may_be_equal(matrix):
    for rows in ([0, 1], [4, 1], [2, 2]):
        assert float(matrix.run("aggregate", "dot", "--rows", rows)) == np.dot(*VALUES[rows])
    assert matrix.run("aggregate", "equal", "--rows", "0,3") == "false\n"
    matrix.run("apply", "copy", 0, 3)
    assert matrix.json("aggregate", "equal", "--rows", "0,3") == {"version": 1, "value": True}


def test_aggregates_of_integers_are_exact(model):
    model.create("--from", np.array([2**62 + 1, 2**62, 2**62]), "--blocks", "1,1")
    assert model.run("aggregate", "sum") == f"{3 * 2**62 + 1}\n"
    assert model.json("aggregate", "max")["value"] == 2**62 + 1


@pytest.mark.parametrize("function", MAPPINGS)
def test_a_function_changes_the_selected_elements_only(matrix, function):
    for flags, where in SELECTIONS:
        matrix.run("set", VALUES)
        matrix.run("apply", *function.split(), *flags)
        expected = VALUES.copy()
        with np.errstate(all="ignore"):
            expected[where] = MAPPINGS[function](VALUES[where])
        assert_has(matrix, expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_two_rows_combine_into_a_third_on_other_nodes(model, name):
    model.create("--from", OTHER, "--blocks", "1,7")
    model.run("apply", name, 4, 0, 2)
    expected = OTHER.copy()
    expected[2] = OPERATORS[name](OTHER[4], OTHER[0])
    assert_has(model, expected)


def test_axpy_and_copy_change_their_last_row(matrix):
    matrix.run("apply", "axpy", "-5e-1", 4, 1)
    matrix.run("apply", "copy", 0, 3)
    expected = VALUES[[0, 1, 2, 0, 4]]
    expected[1] -= 0.5 * VALUES[4]
    assert_has(matrix, expected)


def test_eye_and_diag_clear_the_rest(matrix):
    matrix.run("apply", "eye")
    assert_has(matrix, np.eye(5, 7))
    matrix.run("apply", "diag", VALUES[:, 0])
    assert_has(matrix, np.eye(5, 7) * VALUES[:, :1])


def test_init_gives_the_values_that_create_does(ndwire, node, matrix):
    matrix.run("apply", "init", "normal", "--seed", 9)
    flags = ("--shape", "5,7", "--dtype", "f64", "--init", "normal", "--seed", 9)
    assert_has(matrix, ndwire.model(node).create(*flags).pull())


@pytest.mark.parametrize("name", ["set", *OPERATORS])
def test_set_combines_values_whatever_the_rule(model, name):
    model.create("--from", VALUES, "--blocks", "2,2", "--rule", "adam")
    expected, operator = VALUES.copy(), OPERATORS.get(name, lambda _, new: new)
    for version, (flags, where) in enumerate(SELECTIONS[:2] + SELECTIONS[4:], 1):
        assert model.json("set", OTHER[where], "--op", name, *flags)["version"] == version
        expected[where] = operator(expected[where], OTHER[where])
        assert_has(model, expected)


def test_functions_work_on_the_rows_of_a_table(model):
    model.create("--table", "--from", {"e": VALUES, "e.ids": np.arange(5) << 40})
    model.run("apply", "scale", 2)
    model.run("apply", "add", 0, 3 << 40, 17)
    row = 2 * (VALUES[0] + VALUES[3])
    np.testing.assert_array_equal(model.pull("--rows", 17), [row])
    assert float(model.run("aggregate", "sum")) == 2 * VALUES.sum() + row.sum()


def test_flags_may_stand_on_both_sides_of_the_function(matrix):
    matrix.run("apply", "--along", -1, "fill", -9, "--index", 2)
    matrix.run("apply", "--json", "clip", "--rows", 2, -4, 4)
    assert_has(matrix, np.where(np.arange(5)[:, None] == 2, -4, VALUES))
    both = matrix.fails("apply", "--rows", 1, "abs", "--columns", 1, status=2)
    assert "cannot be used with" in both


@pytest.mark.parametrize("name", ["exp", "help"])
def test_a_model_may_have_the_name_of_a_function(ndwire, node, name):
    model = ndwire.model(node, name).create("--shape", 2)
    model.run("apply", "exp")
    assert model.pull().tolist() == [1, 1]


def test_the_help_lists_each_function_with_its_arguments(ndwire):
    text = ndwire.run("help", "apply")
    assert all(it in text for it in ["clip LOW HIGH", "axpy ALPHA X Y", "kaiming-normal"])


def test_scalars_and_empty_tensors_are_tensors_too(model):
    model.create("--from", {"scalar": np.array(2.0), "empty": np.zeros((0, 3))})
    model.run("push", {"scalar": np.array(1.0), "empty": np.zeros((0, 3))})
    for name, total in [("scalar", 6), ("empty", 0)]:
        model.run("apply", "scale", 2, "--tensor", name)
        assert float(model.run("aggregate", "sum", "--tensor", name)) == total
    assert {name: it.shape for name, it in model.pull_all().items()} == {
        "scalar": (),
        "empty": (0, 3),
    }
    assert "no elements" in model.fails("aggregate", "min", "--tensor", "empty")


def test_values_are_read_as_python_prints_them(model):
    model.create("--from", {"mask": np.zeros(3, bool), "wave": np.ones(2, "c8")})
    model.run("apply", "fill", True, "--tensor", "mask", "--rows", "[0 2]")
    model.run("apply", "scale", -1 + 2j, "--tensor", "wave")
    assert model.pull("--tensor", "mask").tolist() == [True, False, True]
    assert complex(model.run("aggregate", "sum", "--tensor", "wave")) == -2 + 4j
    assert "real numbers" in model.fails("aggregate", "max", "--tensor", "wave")
    assert "bool cannot hold 2" in model.fails("apply", "fill", 2, "--tensor", "mask")


def test_half_floats_are_summed_in_a_wider_type(model):
    save_file({"x": np.ones(1001, ml_dtypes.bfloat16)}, "ones.safetensors")
    model.create("--from", "ones.safetensors")
    model.run("apply", "scale", 3)
    assert float(model.run("aggregate", "sum")) == 3003
    model.run("pull", "--out", "x.safetensors")
    expected = np.full(1001, 3, ml_dtypes.bfloat16)
    np.testing.assert_array_equal(load_file("x.safetensors")["x"], expected, strict=True)

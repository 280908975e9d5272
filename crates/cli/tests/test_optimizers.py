"""The optimizers, with torch.optim as the judge, and the paper for FTRL-Proximal."""

import numpy as np
import pytest

STEPS = 100
SHAPE = (6, 11)
# Uneven blocks, so that every node has several and vector loops have tails.
BLOCKS = ("--blocks", "2,9")
TOLERANCE = {"f4": 2e-6, "f8": 1e-14}

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.02, "momentum": 0.9}),
    ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
    ("SGD", {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.5}),
    ("Adagrad", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "centered": True}),
    ("RMSprop", {"momentum": 0.5, "eps": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "amsgrad": True}),
    ("Adam", {"lr": 0.02, "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.2}),
]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def flags_for(name, settings):
    flags = ["--rule", name.lower()]
    for key, value in settings.items():
        flags.append("--" + key.replace("_", "-"))
        if value is not True:
            flags.append(",".join(map(str, np.atleast_1d(value))))
    return flags


def cases(optimizers):
    return [pytest.param(name, it, id="-".join([name, *it])) for name, it in optimizers]


def draw(rng, scale=1.0):
    """A tensor of each precision: one model has both, which halves the number of commands."""
    return {dtype: (scale * rng.normal(size=SHAPE)).astype(dtype) for dtype in TOLERANCE}


def assert_close(values, expected):
    for dtype, tolerance in TOLERANCE.items():
        np.testing.assert_allclose(
            values[dtype], expected[dtype], rtol=tolerance, atol=tolerance, strict=True
        )


class Judge:
    """A torch optimizer over copies of the same tensors."""

    def __init__(self, torch, name, settings, start):
        self.torch = torch
        self.tensors = {key: torch.tensor(it, requires_grad=True) for key, it in start.items()}
        self.optimizer = getattr(torch.optim, name)(self.tensors.values(), **settings)

    def step(self, gradients, rows=None):
        for key, tensor in self.tensors.items():
            gradient = self.torch.tensor(gradients[key])
            if rows is not None:
                gradient = self.torch.sparse_coo_tensor(
                    rows[None], gradient, SHAPE, check_invariants=True
                )
            tensor.grad = gradient
        with self.torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()

    def values(self):
        return {key: it.detach().numpy() for key, it in self.tensors.items()}


def train(torch, rng, model, name, settings, workers=0, layout=()):
    start = draw(rng)
    updater = ("--updater", "sync", "--workers", workers) if workers else ()
    model.create("--from", start, *layout, *updater, *flags_for(name, settings))
    judge = Judge(torch, name, settings, start)
    for step in range(STEPS):
        # Gradients that shrink tell amsgrad from plain Adam.
        gradients = [draw(rng, 0.97**step) for _ in range(workers or 1)]
        for worker, gradient in enumerate(gradients):
            model.run("push", gradient, *(("--worker", worker) if workers else ()))
        judge.step({key: np.mean([it[key] for it in gradients], axis=0) for key in start})
        if step in (0, STEPS // 2, STEPS - 1):
            assert_close(model.pull_all(), judge.values())
        if step == STEPS // 2:
            (group,) = judge.optimizer.param_groups
            group["lr"] *= 0.3
            model.run("set-lr", group["lr"])


@pytest.mark.parametrize(("name", "settings"), cases(OPTIMIZERS))
@pytest.mark.heavy("PyTorch")
def test_one_node_steps_as_torch_does(torch, rng, ndwire, node, name, settings):
    train(torch, rng, ndwire.model(node), name, settings)


@pytest.mark.parametrize(("name", "settings"), cases(dict(OPTIMIZERS).items()))
@pytest.mark.heavy("PyTorch")
def test_three_nodes_step_as_torch_does_on_the_mean_of_two_workers(
    torch, rng, model, name, settings
):
    train(torch, rng, model, name, settings, workers=2, layout=BLOCKS)


def rows_of(values, rows):
    return values | {f"{key}.ids": rows for key in values}


@pytest.mark.parametrize("is_table", [False, True], ids=["matrix", "table"])
@pytest.mark.parametrize(
    ("rule", "name", "settings"),
    [
        ("adagrad", "Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.5}),
        # SparseAdam adds eps before it corrects the bias, so the two agree only where eps is lost.
        ("adam", "SparseAdam", {"lr": 0.02, "eps": 1e-30}),
    ],
    ids=["Adagrad", "SparseAdam"],
)
@pytest.mark.heavy("PyTorch")
def test_rows_step_as_sparse_gradients_do(torch, rng, model, rule, name, settings, is_table):
    start, ids = draw(rng), np.arange(SHAPE[0]) * (10**15 if is_table else 1)
    layout = (rows_of(start, ids), "--table") if is_table else (start, *BLOCKS)
    model.create("--from", *layout, *flags_for(rule, settings))
    judge = Judge(torch, name, settings, start)
    for _ in range(STEPS):
        # With repeats, and often with no row for one of the nodes.
        rows = rng.integers(SHAPE[0], size=3)
        gradients = {key: it[:3] for key, it in draw(rng).items()}
        model.run("push", rows_of(gradients, ids[rows]))
        judge.step(gradients, rows)
    wanted = ",".join(map(str, ids))
    assert_close({it: model.pull("--tensor", it, "--rows", wanted) for it in start}, judge.values())


class Ftrl:
    """Algorithm 1 of McMahan et al. (2013), "Ad Click Prediction: a View from the Trenches"."""

    def __init__(self, lr=0.1, beta=1.0, l1=0.0, l2=0.0):
        self.alpha, self.beta, self.l1, self.l2 = lr, beta, l1, l2
        self.z, self.n = np.zeros(SHAPE), np.zeros(SHAPE)

    def weights(self):
        per_rate = (self.beta + np.sqrt(self.n)) / self.alpha + self.l2
        shrunk = -(self.z - np.sign(self.z) * self.l1) / per_rate
        return np.where(np.abs(self.z) <= self.l1, 0, shrunk)

    def step(self, gradient):
        sigma = (np.sqrt(self.n + gradient**2) - np.sqrt(self.n)) / self.alpha
        self.z += gradient - sigma * self.weights()
        self.n += gradient**2


@pytest.mark.parametrize(
    "settings", [{}, {"lr": 0.5, "beta": 0.3, "l1": 4.0, "l2": 2.0}], ids=["plain", "penalised"]
)
def test_ftrl_follows_the_paper_for_whole_tensors_and_for_rows(rng, model, settings):
    model.create("--from", draw(rng, 0), *BLOCKS, *flags_for("ftrl", settings))
    paper = Ftrl(**settings)
    for step in range(STEPS):
        rows = rng.integers(SHAPE[0], size=SHAPE[0]) if step % 2 else np.arange(SHAPE[0])
        pushed, gradient = draw(rng)["f4"], np.zeros(SHAPE)
        gradients = {dtype: pushed.astype(dtype) for dtype in TOLERANCE}
        model.run("push", rows_of(gradients, rows) if step % 2 else gradients)
        np.add.at(gradient, rows, pushed)
        paper.step(gradient)
    values, expected = model.pull_all(), paper.weights()
    assert_close(values, {dtype: expected.astype(dtype) for dtype in TOLERANCE})
    assert (expected == 0).any() == ("l1" in settings)
    assert all(np.array_equal(it == 0, expected == 0) for it in values.values())

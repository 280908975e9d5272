"""The parameter server from Python."""

import http.client
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import ndwire as nd
import numpy as np
import pytest

# Large enough to lie on both nodes.
SHAPE = (300, 100)


def ramp(dtype="f4"):
    return np.arange(np.prod(SHAPE)).reshape(SHAPE).astype(dtype)


def test_an_array_or_a_dict_comes_back_as_it_went_in(ps, same):
    lone, named = ps.create("lone", ramp().T), ps.create("named", {"w": ramp(), "n": np.int64(3)})
    same(lone.push_pull(ramp().T), 2 * ramp().T)
    named.push({"n": 4})
    named.push(ramp(), tensor="w")
    pulled = named.pull()
    assert (list(pulled), pulled["n"], named.version) == (["w", "n"], 7, 2)
    same(named.pull(tensor="w"), 2 * ramp())
    assert not pulled["w"].flags.writeable
    assert list(ps.create("one", {"only": np.ones(1)}).pull()) == ["only"]
    assert (lone.is_new, ps.create("lone", ramp().T).is_new) == (True, False)


def test_pull_writes_into_the_callers_arrays(ps, same):
    w = ps.create("w", {"w": ramp(), "blocks": nd.Tensor(SHAPE, "i2", nd.Constant(5), (7, 9))})
    out = {"w": np.zeros(SHAPE, "f4"), "blocks": np.zeros(SHAPE[::-1], "i2").T}
    assert w.pull(out=out) is out
    same(out["w"], ramp())
    assert (out["blocks"] == 5).all()
    assert w.push_pull(out, out=out) is out
    same(out["w"], 2 * ramp())
    same(w.pull(np.zeros(SHAPE, "i2"), tensor="blocks"), np.full(SHAPE, 10, "i2"))


def test_a_misfit_out_is_refused_before_the_push(ps):
    w = ps.create("w", ramp())
    with pytest.raises(ValueError, match=r"out is f64 \[300, 100\], not f32"):
        w.push_pull(ramp(), out=ramp("f8"))
    assert w.aggregate("max") == ramp().max()


@pytest.mark.parametrize("prefix", ["", "udp://"])
def test_pulling_into_arrays_takes_no_new_memory(script, prefix):
    # New memory for the values would have to be faulted in, at 8,192 pages for each pull.
    code = """
        import ctypes, resource, tracemalloc
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages
        nodes = [nd.Node(), nd.Node()]
        w = nd.connect([args[0] + it.address for it in nodes]).create("w", np.ones(2**23, "f4"))
        out = np.zeros(2**23, "f4")
        faults = lambda: resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        tracemalloc.start()
        costs = []
        for _ in range(9):
            before = faults()
            w.pull(out=out)
            costs.append(faults() - before)
        print(sorted(costs)[4], tracemalloc.get_traced_memory()[1], out.min())
    """
    faults, traced, least = map(float, script(code, prefix).finish().split())
    assert (faults < 100, traced < 10_000, least) == (True, True, 1), (faults, traced)


def test_sync_workers_meet_in_each_pass(servers):
    def work(worker):
        ps = nd.connect(servers, worker)
        w = ps.create("w", nd.Tensor(SHAPE), updater=nd.Sync(workers=3), rule=nd.Mean())
        return [w.push_pull(np.full(SHAPE, worker, "f4"))[-1, -1] for _ in range(5)], w.next_pass

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [([1, 2, 3, 4, 5], 5)] * 3


def test_a_timeout_names_the_missing_and_says_what_became_of_the_update(ps, servers):
    w = ps.create("w", np.zeros(1), updater=nd.Sync(workers=2))
    other = nd.connect(servers, worker=17).open("w")
    other.join()
    with pytest.raises(TimeoutError, match="17") as raised:
        w.push_pull(np.ones(1), timeout=0.5)
    assert raised.value.accepted is True
    w.push(np.ones(1), for_pass=0)
    other.leave()
    assert w.push_pull(np.ones(1), for_pass=0) == 1


@pytest.mark.parametrize(
    ("updater", "spec"),
    [
        (nd.Async(), "async"),
        (nd.Sync(2, patience=1.5), "sync of 2 within 1.5s"),
        (nd.SoftSync(3, scale_by_staleness=True), "softsync of 3, scaled by staleness"),
        (nd.Timed(every=0.25), "timed every 250ms"),
        (nd.SSP(workers=4, staleness=2), "ssp of 4 within 2"),
    ],
)
def test_every_updater_reaches_the_node(ps, updater, spec):
    ps.create("w", np.zeros(1), updater=pickle.loads(pickle.dumps(updater)))
    assert f"updater {spec}," in repr(ps.open("w"))


RULES = {
    "add": nd.Add(),
    "mean": nd.Mean(),
    "set": nd.Set(),
    "sgd": nd.SGD(0.5, momentum=0.1, nesterov=True, weight_decay=0.2),
    "adagrad": nd.Adagrad(
        0.5, lr_decay=0.1, initial_accumulator_value=0.3, eps=0.4, weight_decay=0.2
    ),
    "rmsprop": nd.RMSprop(0.5, alpha=0.1, eps=0.3, momentum=0.4, centered=True, weight_decay=0.2),
    "adadelta": nd.Adadelta(0.5, rho=0.1, eps=0.3, weight_decay=0.2),
    "adam": nd.Adam(0.5, betas=[0.1, 0.3], eps=0.4, amsgrad=True, weight_decay=0.2),
    "adamw": nd.AdamW(0.5, betas=[0.1, 0.3], eps=0.4, amsgrad=True, weight_decay=0.2),
    "ftrl": nd.FTRL(0.5, beta=0.1, l1=0.2, l2=0.3),
}


@pytest.mark.parametrize("name", RULES)
def test_every_rule_reaches_the_node_with_all_its_settings(ps, name):
    ps.create("w", np.zeros(1), rule=RULES[name])
    settings = vars(RULES[name])
    assert ps.open("w").spec["training"]["rule"] == ({name: settings} if settings else name)


def test_the_learning_rate_changes(ps):
    w = ps.create("w", np.zeros(1), rule=nd.SGD(lr=1))
    w.push(np.ones(1))
    w.set_lr(0.25)
    assert w.push_pull(np.ones(1)) == -1.25


@pytest.mark.parametrize(
    ("init", "mean", "std", "is_uniform"),
    [
        (nd.Uniform(1, 4), 2.5, 0.75**0.5, True),
        (nd.Normal(2, 3, seed=1), 2, 3, False),
        (nd.Xavier(), 0, (2 / 400) ** 0.5, True),
        (nd.Xavier(normal=True), 0, (2 / 400) ** 0.5, False),
        (nd.Kaiming(), 0, (2 / 100) ** 0.5, True),
        (nd.Kaiming(normal=True), 0, (2 / 100) ** 0.5, False),
    ],
)
def test_initial_values_are_made_on_the_nodes(ps, same, init, mean, std, is_uniform):
    values = ps.create("w", nd.Tensor(SHAPE, np.float64, init)).pull()
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=std / 30)
    assert (np.abs(values - mean).max() < 2 * std) == is_uniform
    ps.drop("w")
    later = ps.create("w", np.zeros(SHAPE))
    later.initialise(init)
    same(later.pull(), values)


def test_rows_are_pushed_and_pulled_by_ids_of_any_kind(ps, same):
    w, expected = ps.create("w", ramp()), ramp()
    for ids in [
        [299, 0, 299],
        np.array([5, 7], "u1"),
        np.arange(12)[::-3],
        np.array([[1, 2], [3, 1]]),
        [],
        range(3),
    ]:
        places = np.asarray(ids, int)
        w.push_rows(ids, np.ones((*places.shape, 100), "f4"))
        np.add.at(expected, places, 1)
        same(w.pull_rows(ids), expected[places])
    for ids, cause in [
        ([300], "300"),
        (np.ones(1), "integers"),
        (np.ones(1, bool), "integers"),
        ([2**64], "64-bit"),
    ]:
        with pytest.raises(ValueError, match=cause):
            w.pull_rows(ids)


def test_a_table_takes_any_ids_beside_a_dense_tensor(ps):
    w = ps.create("w", {"items": nd.Table(2, init=nd.Constant(1)), "bias": np.zeros((2, 2), "f4")})
    update = {
        "items": nd.Rows([2**64 - 1, 42], np.eye(2, dtype="f4")),
        "bias": nd.Along([0], 1, np.ones(2, "f4")),
    }
    pulled = w.push_pull(update)
    assert pulled["items"].ids.tolist() == [42, 2**64 - 1]
    assert pulled["bias"].tolist() == [[0, 1], [0, 1]]
    assert w.pull_rows(np.array([-1, 7]), tensor="items").tolist() == [[2, 1], [1, 1]]
    assert ps.create("copy", pulled).pull_rows([42], tensor="items").tolist() == [[1, 2]]


def test_reads_and_aggregates_agree_with_numpy(ps, same):
    values = ramp("f8") - 1000
    w = ps.create("w", values)
    scopes = [
        ({}, values),
        ({"rows": [299, 3]}, values[[299, 3]]),
        ({"columns": [4, 1]}, values[:, [4, 1]]),
        ({"elements": [(0, 1), (299, 2)]}, values[[0, 299], [1, 2]]),
        ({"along": [0], "index": 5}, values[:, 5]),
    ]
    for scope, part in scopes:
        same(w.read(**scope), part)
        size = np.abs(part)
        expected = {
            "sum": part.sum(),
            "asum": size.sum(),
            "min": part.min(),
            "max": part.max(),
            "amin": size.min(),
            "amax": size.max(),
            "nnz": np.count_nonzero(part),
            "nrm2": np.linalg.norm(part),
        }
        assert {it: w.aggregate(it, **scope) for it in expected} == pytest.approx(expected)
    assert (w.dot(0, 299), w.equal(0, 299), w.equal(1, 1)) == (values[0] @ values[299], False, True)
    assert ps.create("exact", np.full(3, 2**63 - 1)).aggregate("sum") == 3 * (2**63 - 1)
    assert ps.create("complex", np.full(2, 1 + 2j)).aggregate("sum") == 2 + 4j


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("fill", 2), lambda it: 0 * it + 2),
        (("scale", np.float32(0.5)), lambda it: it / 2),
        (("clip", 1, 2.5), lambda it: it.clip(1, 2.5)),
        (("pow", 3), lambda it: it**3),
        (("soft_threshold", 1), lambda it: np.maximum(it - 1, 0)),
        *[
            ((it,), getattr(np, it))
            for it in ["abs", "sign", "round", "floor", "ceil", "sqrt", "exp", "log"]
        ],
    ],
)
def test_elements_are_mapped_on_the_nodes(ps, call, expected):
    values = ramp("f8") / 7001 + 0.1
    w = ps.create("w", values)
    w.apply(*call, rows=[0, 299])
    values[[0, 299]] = expected(values[[0, 299]])
    np.testing.assert_allclose(w.pull(), values)


def test_values_and_rows_are_combined_on_the_nodes(ps, same):
    w, expected = ps.create("w", {"w": np.zeros(SHAPE), "b": np.zeros(1)}), ramp("f8")
    w.set({"w": ramp("f8"), "b": np.ones(1)})
    w.set(np.full(SHAPE, 2.0), op="mul", tensor="w")
    w.set(np.ones((300, 1)), op="sub", columns=[3], tensor="w")
    w.axpy(0.5, 299, 0, tensor="w")
    w.copy_row(0, into=298, tensor="w")
    w.combine_rows("max", 1, 297, into=2, tensor="w")
    expected *= 2
    expected[:, 3] -= 1
    expected[0] += expected[299] / 2
    expected[298], expected[2] = expected[0], expected[297]
    same(w.pull()["w"], expected)
    w.eye(tensor="w")
    same(w.read(tensor="w"), np.eye(*SHAPE))
    w.diag(np.arange(100.0), tensor="w")
    same(w.read(tensor="w"), np.eye(*SHAPE) * np.arange(100))


def test_updates_are_made_smaller(ps):
    w = ps.create("w", np.zeros(2, "f4"))
    w.set_encoding("bfloat16")
    assert w.push_pull(np.float32([1.001, 0])).tolist() == [1, 0]
    w.set_encoding(threshold=1)
    assert w.push_pull(np.float32([-1.5, 0.75])).tolist() == [0, 0]
    other = ps.open("w")
    other.set_encoding(threshold=1)
    other.set_remainder(w.remainder())
    assert other.push_pull(np.float32([-0.25, 0.25])).tolist() == [0, 1]


def test_a_follower_gets_versions_that_stay_as_they_are(ps, same):
    w, kept = ps.create("w", {"w": np.zeros(SHAPE, "f4")}), []
    with w.follow(timeout=60) as versions:
        for message in versions:
            kept.append(message)
            if message.version == 5:
                break
            w.push_rows([message.version], np.ones((1, 100), "f4"))
        with pytest.raises(TimeoutError):
            versions.recv(timeout=0.01)
    assert [(it.version, it["w"].sum()) for it in kept] == [(n, 100 * n) for n in range(6)]
    same(kept[-1].copy_to(np.empty(SHAPE, "f4")), w.pull()["w"])


def test_a_node_keeps_its_data_and_a_model_moves_as_a_file(ps, tmp_path, same):
    with nd.Node(data=tmp_path / "data") as node:
        values = nd.connect(node.address).create("w", ramp(), rule=nd.Adam()).push_pull(ramp())
    with nd.Node(data=tmp_path / "data") as node:
        assert node.recovered == [{"name": "w", "version": 1, "went_back": False}]
        assert nd.connect(node.address).open("w").save(tmp_path / "w.safetensors") == 1
    same(ps.load("w", tmp_path / "w.safetensors").pull(), values)


def test_a_node_has_a_status_page_if_asked():
    with nd.Node(http="127.0.0.1:0") as node:
        nd.connect(node.address).create("w", np.ones(1))
        page = http.client.HTTPConnection(node.http_address, timeout=60)
        page.request("GET", "/status")
        assert json.load(page.getresponse())["models"][0]["name"] == "w"
    assert nd.Node().http_address is None


def test_a_relay_serves_its_nodes_models(ps, servers):
    ps.create("w", ramp())
    with nd.Node(relay=servers) as relay:
        assert nd.connect(relay.address).open("w").push_pull(ramp())[0, 1] == 2


def test_mistakes_raise_what_python_expects_and_change_nothing(ps):
    w = ps.create("w", np.zeros(2, "f4"))
    mistakes = [
        (lambda: w.push(np.zeros(2)), ValueError, r"f32 \[2\], but the update is f64"),
        (lambda: w.push(np.float32([1, np.nan])), ValueError, "NaN"),
        (lambda: w.aggregate("mode"), ValueError, "`nrm2`"),
        (lambda: w.apply("clip", 1), ValueError, r"clip\(low, high\)"),
        (lambda: w.read(row=[1]), TypeError, "'row'"),
        (lambda: w.read(rows=[1], columns=[0]), ValueError, "only one"),
        (lambda: ps.open("v"), LookupError, '"v"'),
        (lambda: ps.create("w", np.zeros(3, "f4")), ValueError, "it exists"),
        (lambda: ps.create("v", np.zeros(1), rule="adam"), TypeError, "ndwire.Rule"),
        (lambda: ps.create("v", np.zeros(1), rule=nd.Adam(lr=-1)), ValueError, "lr"),
        (lambda: ps.create("v", np.zeros(1), rule=nd.Adam(lr=np.nan)), ValueError, "finite"),
        (lambda: ps.create("v", np.zeros(1), rule=nd.Custom("lion")), ValueError, "lion"),
        (lambda: ps.create("v", np.zeros(1), updater=nd.Sync(0)), ValueError, "1 or more"),
        (lambda: ps.create("v", nd.Tensor((2**20, 2**22))), MemoryError, "bytes"),
        (lambda: ps.create("v", nd.Tensor((-1, 2))), ValueError, "negative"),
        (lambda: ps.load("v", "/nonexistent/v.safetensors"), OSError, "nonexistent"),
    ]
    for mistake, error, cause in mistakes:
        with pytest.raises(error, match=cause):
            mistake()
    assert (w.pull().tolist(), w.version) == ([0, 0], 0)
    assert [model["name"] for node in ps.status() for model in node["models"]] == ["w"]
    ps.drop("w")
    with pytest.raises(nd.NotFoundError):
        w.pull()
    ps.close()
    with pytest.raises(nd.ClosedError):
        w.pull()


def test_models_differ_in_their_random_values_unless_a_seed_is_given(ps):
    def pull_row(name, **seed):
        return ps.create(name, nd.Table(4, init=nd.Normal(**seed))).pull_rows([7]).tolist()

    users = pull_row("users")
    assert pull_row("items") != users
    assert pull_row("first", seed=0) == pull_row("second", seed=0)
    ps.drop("users")
    assert pull_row("users") == users

    dense = [ps.create(name, nd.Tensor((8, 4))) for name in ["left", "right"]]
    for model in dense:
        model.initialise(nd.Normal())
    assert dense[0].pull().tolist() != dense[1].pull().tolist()


def test_spec_and_repr_show_the_learning_rate_in_force(ps):
    first = ps.create("w", np.zeros(1), rule=nd.SGD(lr=0.5))
    first.set_lr(0)
    reopened = [ps.create("w", np.zeros(1), rule=nd.SGD(lr=lr)) for lr in [0.5, 0]]
    for model in [first, *reopened, ps.open("w")]:
        assert model.spec["training"]["rule"]["sgd"]["lr"] == 0
        assert "lr=0.0" in repr(model)


def test_a_gradient_of_none_is_skipped_and_the_pass_still_counts(ps):
    w = ps.create("w", {"a": np.zeros(1), "b": np.zeros(1)}, updater=nd.Sync(1))
    w.push({"a": None, "b": None})
    assert w.push_pull({"a": np.ones(1), "b": None}, buffers={"b": [5.0]}) == {"a": 1, "b": 5}
    assert w.version == 2
    with pytest.raises(TypeError, match="NoneType"):
        w.set({"a": None})


def test_a_client_returns_to_shared_memory_after_all_its_nodes_restart(tmp_path):
    nodes = [nd.Node(data=tmp_path / str(index)) for index in range(3)]
    with nd.connect([node.address for node in nodes]) as ps:
        w = ps.create("w", ramp())
        for index, node in enumerate(nodes):
            address = node.address
            node.close()
            nodes[index] = nd.Node(address, data=tmp_path / str(index))
        for _ in range(5):
            w.push(ramp())
        assert [status["local_clients"] for status in ps.status()] == [1, 1, 1]
    for node in nodes:
        node.close()

"""PyTorch's tensors, modules and data loaders."""

import tracemalloc

import ndwire as nd
import numpy as np
import pytest

pytestmark = pytest.mark.heavy("PyTorch")


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    def network():
        layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.Conv2d(64, 64, 3)]
        module = torch.nn.Sequential(*layers)
        module(torch.randn(2, 3, 8, 8))
        return module

    return network


def assert_same(torch, got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_layout=False)


def test_tensors_come_back_exactly(torch, carry):
    base = torch.randn(6, 50) * 100
    types = (
        "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    )
    for name in types.split():
        typed = base.to(getattr(torch, name))
        for tensor in [
            typed,
            typed.T,
            typed[1::2, ::3],
            typed[2, 3],
            typed[:0],
            typed[:1].expand(4, 50),
        ]:
            assert_same(torch, nd.to_torch(carry(tensor).array), tensor)
    complex_values = torch.randn(4, dtype=torch.complex64)
    for lazy in [
        complex_values.conj(),
        complex_values.conj().imag,
        torch.nn.Parameter(base.bfloat16()),
    ]:
        assert_same(torch, nd.to_torch(carry(lazy).array), lazy.detach().clone())


def test_a_sub_tensor_keeps_its_address_as_a_tensor(torch, carry):
    part = nd.to_torch(carry({"a": nd.Along([0], 3, torch.ones(2))}))["a"]
    assert part[:2] == ((0,), 3)
    assert_same(torch, part.values, torch.ones(2))


def test_a_batch_norm_state_dict_comes_back_exactly(torch, carry, ps, network):
    module = network()
    state = dict(module.state_dict())
    assert state["1.num_batches_tracked"] == 1
    assert_same(torch, nd.to_torch(carry(module.state_dict())), state)
    assert_same(torch, nd.to_torch(ps.create("w", module).pull()), state)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_version_is_loaded_into_a_module_in_place(torch, ps, network, layout, dtype):
    source, pulled, followed = (
        network().to(dtype=getattr(torch, dtype), memory_format=getattr(torch, layout))
        for _ in range(3)
    )
    w = ps.create("w", source)
    places = [it.data_ptr() for it in pulled.parameters()]
    assert w.pull(out=pulled) is pulled
    w.follow().recv(60).copy_to(followed)
    assert_same(torch, pulled.state_dict(), source.state_dict())
    assert_same(torch, followed.state_dict(), source.state_dict())
    assert [it.data_ptr() for it in pulled.parameters()] == places


def test_loading_a_module_allocates_no_array(torch, ps):
    module = torch.nn.Linear(1000, 1000)
    version = ps.create("w", module).follow().recv(60)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        version.copy_to(module)
        ps.open("w").pull(out=module)
        peak = tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    assert peak < 100_000
    assert not any(event.cpu_memory_usage > 0 for event in profile.events())


def test_a_pull_between_forward_and_backward_is_noticed(torch, ps):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    ps.create("w", torch.zeros(2)).pull(out=weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_sparse_gradients_are_pushed_as_rows(torch, ps):
    embedding = torch.nn.Embedding(5000, 8, sparse=True)
    w = ps.create("w", embedding, rule=nd.SGD(lr=0.5))
    embedding(torch.tensor([3, 4999, 3])).square().sum().backward()
    pulled = w.push_pull({"weight": embedding.weight.grad})
    torch.optim.SGD(embedding.parameters(), lr=0.5).step()
    torch.testing.assert_close(nd.to_torch(pulled["weight"]), embedding.weight.detach())
    ids = torch.tensor([[3], [4]], dtype=torch.int32)
    np.testing.assert_array_equal(w.pull_rows(ids), pulled["weight"][ids])


@pytest.mark.parametrize("kind", ["udp", "ipc"])
def test_data_loaders_fork_beside_a_busy_stream(script, channel):
    code = """
        import threading, torch

        node, sub = nd.Node(), nd.Subscriber(args[0])
        pub = nd.Publisher(sub.channel)
        w = nd.connect(node.address).create("w", np.arange(40.0).reshape(20, 2))

        class Table(torch.utils.data.Dataset):
            own = None

            def __len__(self):
                return 20

            def __getitem__(self, row):
                try:
                    return w.pull_rows([row]), "inherited"
                except nd.ForkError:
                    self.own = self.own or nd.connect(node.address).open("w")
                    return nd.to_torch(self.own.pull_rows([row])), "own"

        def chatter():
            while not done.is_set():
                pub.send(np.full(30_000, len(heard)))
                heard.append(sub.recv(60).array[-1])

        done, heard = threading.Event(), []
        thread = threading.Thread(target=chatter)
        thread.start()
        for _ in range(5):
            forking = {"num_workers": 1, "multiprocessing_context": "fork"}
            batches = list(torch.utils.data.DataLoader(Table(), 4, **forking))
            assert sum(rows.sum() for rows, _ in batches) == 780
            assert {it for _, whose in batches for it in whose} == {"own"}
        done.set()
        thread.join()
        pub.close()
        print(heard == list(range(len(heard))) and len(heard) > 0, w.aggregate("sum"))
    """
    assert script(code, channel).finish() == "True 780.0\n"

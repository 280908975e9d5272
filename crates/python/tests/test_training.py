"""The manual's PyTorch recipe on modules with ties, buffers, frozen layers and half floats."""

import copy

import ndwire as nd
import numpy as np
import pytest

pytestmark = pytest.mark.heavy("PyTorch")

LEARNING_RATE = 0.1


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def net(torch):
    """It has a tied weight, a frozen layer, buffers and an unused parameter."""
    layers = [torch.nn.Embedding(6, 4), torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(4, 6))
    net[3].weight = net[0].weight
    net[1].requires_grad_(False)
    net.unused = torch.nn.Parameter(torch.ones(2))
    return net


def compute_gradients(torch, net):
    tokens = torch.arange(6)
    net.zero_grad()
    torch.nn.functional.cross_entropy(net(tokens), tokens.roll(1)).backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


def train_reference(torch, net, step_count=3):
    reference = copy.deepcopy(net)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=LEARNING_RATE, eps=1e-3)
    for _ in range(step_count):
        compute_gradients(torch, reference)
        optimizer.step()
    return dict(reference.state_dict())


def build_rule():
    return nd.AdamW(lr=LEARNING_RATE, eps=1e-3)


def copy_gradients(gradients):
    return {name: it.clone() for name, it in gradients.items() if it is not None}


def run_push_pull(model, net, gradients):
    model.push_pull(gradients, out=net)


def run_push_then_pull(model, net, gradients):
    model.push(copy_gradients(gradients))
    model.pull(out=net)


def run_with_a_second_module(model, net, gradients):
    model.pull(out=(evaluated := copy.deepcopy(net)))
    model.push(copy_gradients(gradients))
    model.pull(out=evaluated)
    model.pull(out=net)


def run_with_a_follower(model, net, gradients):
    model.push(copy_gradients(gradients))
    copy_version(model, net)


def copy_version(model, net):
    with model.follow() as follower:
        follower.recv(60).copy_to(net)


def run_without_grad_attributes(model, net, gradients):
    net.zero_grad()
    model.push(gradients)
    model.pull(out=net)


def run_with_every_name(model, net, gradients):
    state = net.state_dict(keep_vars=True)
    model.push_pull({name: value.grad for name, value in state.items()}, out=net)


@pytest.mark.parametrize(
    "run_step",
    [
        run_push_pull,
        run_push_then_pull,
        run_with_a_second_module,
        run_with_a_follower,
        run_with_every_name,
        run_without_grad_attributes,
    ],
)
@pytest.mark.parametrize("is_reopened", [False, True])
def test_each_form_of_the_recipe_matches_torch_optim(torch, ps, net, run_step, is_reopened):
    expected = train_reference(torch, net)
    model = ps.create("net", net, updater=nd.Sync(1), rule=build_rule())
    if is_reopened:
        model = ps.open("net")
        if run_step is run_with_a_follower:
            copy_version(model, net)
        elif run_step is not run_push_pull:
            model.pull(out=net)
    for _ in range(3):
        run_step(model, net, compute_gradients(torch, net))
    torch.testing.assert_close(dict(net.state_dict()), expected)
    torch.testing.assert_close(nd.to_torch(model.pull()), expected)


@pytest.mark.parametrize("omitted", [None, "0.weight", "3.weight"])
def test_a_checkpoint_trains_under_whichever_tied_names_it_has(torch, ps, net, tmp_path, omitted):
    from safetensors.torch import save_file

    expected, path = train_reference(torch, net), tmp_path / "net.safetensors"
    state = {name: value.clone() for name, value in net.state_dict().items() if name != omitted}
    save_file({**state, "obsolete.mask": torch.ones(2)}, path)
    model = ps.load("net", path, rule=build_rule(), updater=nd.Sync(1))
    with pytest.raises(nd.InvalidError, match=r"obsolete\.mask.*strict=False"):
        model.pull(out=net)
    for _ in range(3):
        model.push_pull(compute_gradients(torch, net), out=net, strict=False)
    torch.testing.assert_close(dict(net.state_dict()), expected)


def test_tied_weights_are_saved_and_loaded_as_safetensors_does(torch, ps, net, tmp_path):
    from safetensors.torch import load_model, save_model

    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    save_model(net, theirs)
    model = ps.load("loaded", theirs)
    assert [it["aliases"] for it in model.spec["tensors"] if it["aliases"]] == [["3.weight"]]

    ps.create("net", net.state_dict(), rule=build_rule()).save(ours, optimizer_state=False)
    assert ps.load("resumed", ours).spec["training"]["rule"]["adamw"]["lr"] == LEARNING_RATE
    blank = copy.deepcopy(net)
    torch.nn.init.zeros_(blank[0].weight)
    load_model(blank, ours)
    torch.testing.assert_close(blank.state_dict(), net.state_dict())


def test_one_tensor_under_two_names_of_a_plain_dict_is_not_tied(torch, ps):
    zeros = torch.zeros(1)
    pulled = ps.create("w", {"a": zeros, "b": zeros}).push_pull({"a": torch.ones(1)})
    assert (pulled["a"], pulled["b"]) == (1, 0)


def test_the_lowest_worker_gives_the_buffers(torch, servers):
    nets = [torch.nn.BatchNorm1d(2) for _ in range(2)]
    with nd.connect(servers, worker=0) as first, nd.connect(servers, worker=1) as second:
        training = {"updater": nd.Sync(2), "rule": nd.SGD(0.1)}
        models = [first.create("net", nets[0], **training), second.open("net")]
        for worker in [0, 1]:
            nets[worker](torch.randn(4, 2) + 10 * worker).sum().backward()
            buffers = nets[worker] if worker else None
            gradients = {name: it.grad for name, it in nets[worker].named_parameters()}
            models[worker].push(gradients, buffers=buffers)
        expected = nets[0].running_mean.clone()
        assert not torch.equal(nets[1].running_mean, expected)
        torch.testing.assert_close(models[1].pull(out=nets[1]).running_mean, expected)


@pytest.mark.parametrize(("rule", "expected_weight"), [(nd.Add(), 3), (nd.SGD(1), -1)])
def test_a_module_that_is_not_trained_leaves_the_buffers_alone(torch, ps, rule, expected_weight):
    idle = torch.nn.BatchNorm1d(1)
    model = ps.create("net", idle, rule=rule)
    model.set({"running_mean": torch.tensor([5.0])})
    model.push({"weight": torch.ones(1)})
    model.push_pull({"weight": torch.ones(1)}, out=(fresh := torch.nn.BatchNorm1d(1)))
    assert (fresh.running_mean, fresh.weight) == (5, expected_weight)


def test_weights_are_refused_as_gradients(ps, net):
    created, opened = ps.create("net", net, rule=build_rule()), ps.open("net")
    updates = [(opened, it) for it in [net, net.state_dict(), net.named_parameters()]]
    for model, update in [*updates, (created, dict(net.state_dict()))]:
        with pytest.raises(nd.InvalidError, match=r"needs gradients.*p\.grad"):
            model.push(update)
    assert ps.open("net").version == 0


def test_a_state_dict_as_out_does_not_reset_running_statistics(torch, ps, net):
    model = ps.create("net", net.state_dict(), rule=build_rule())
    expected, gradients = train_reference(torch, net, step_count=1), compute_gradients(torch, net)
    with pytest.raises(nd.InvalidError, match="out=net"):
        model.push_pull(gradients, out=net.state_dict())
    with pytest.raises(nd.InvalidError, match="out=net"):
        model.push(gradients)
    model.push_pull(gradients, out=net.state_dict(), buffers=net)
    torch.testing.assert_close(dict(net.state_dict()), expected)


def test_gradients_are_not_added_to_the_weights_unless_that_rule_is_named(torch, ps, net):
    gradients = compute_gradients(torch, net)
    with pytest.raises(nd.InvalidError, match="given no rule"):
        ps.create("net", net).push_pull(gradients, out=net)
    expected = net[3].bias.detach() + gradients["3.bias"]
    ps.create("net", net, rule=nd.Add()).push_pull(gradients, out=net)
    torch.testing.assert_close(net[3].bias.detach(), expected)


def test_an_edit_of_a_saved_half_float_replaces_its_master(torch, ps, tmp_path):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    path, ones = tmp_path / "w.safetensors", torch.ones(1, dtype=torch.bfloat16)
    model = ps.create("w", {"w": ones})
    model.push({"w": ones})
    model.save(path)
    with safe_open(path, "pt") as file:
        save_file({**load_file(path), "w": 10 * ones}, tmp_path / "edited", file.metadata())
    assert ps.load("edited", tmp_path / "edited").push_pull({"w": ones})["w"] == 11


def test_a_compiled_module_has_the_names_of_the_plain_one(torch, ps, net, connect):
    expected, plain = train_reference(torch, net, step_count=1), copy.deepcopy(net)
    compiled = torch.compile(net, backend="eager")
    model = ps.create("net", compiled, rule=build_rule())
    compute_gradients(torch, net)
    model.push_pull({name: it.grad for name, it in compiled.named_parameters()}, out=compiled)
    torch.testing.assert_close(nd.to_torch(model.pull()), expected)

    pub, sub = connect("udp")
    pub.send(compiled)
    torch.testing.assert_close(dict(sub.recv().copy_to(plain).state_dict()), expected)


@pytest.mark.parametrize("stored_dtype", ["float32", "bfloat16"])
def test_a_bfloat16_module_follows_float32_masters(torch, ps, stored_dtype):
    net = torch.nn.Linear(64, 64).bfloat16()
    masters = copy.deepcopy(net).float()
    optimizer = torch.optim.SGD(masters.parameters(), lr=2**-14)
    initial = masters if stored_dtype == "float32" else net
    model = ps.create("net", initial, rule=nd.SGD(lr=2**-14))
    for _ in range(50):
        gradients = {name: torch.ones_like(it) for name, it in net.named_parameters()}
        model.push_pull(gradients, out=net)
        for name, master in masters.named_parameters():
            master.grad = gradients[name].float()
        optimizer.step()
    torch.testing.assert_close(net.state_dict(), masters.bfloat16().state_dict(), rtol=0, atol=0)


def test_sparse_gradients_under_momentum_match_torch_optim(torch, ps):
    embedding = torch.nn.Embedding(20, 3, sparse=True)
    model = ps.create("w", embedding, rule=nd.SGD(lr=0.1, momentum=0.9))
    optimizer = torch.optim.SGD(embedding.parameters(), lr=0.1, momentum=0.9)
    for step in range(8):
        optimizer.zero_grad()
        embedding(torch.tensor([step, 19])).square().sum().backward()
        model.push({"weight": embedding.weight.grad})
        optimizer.step()
    torch.testing.assert_close(nd.to_torch(model.pull()["weight"]), embedding.weight.detach())

    table = ps.create("table", nd.Table(3), rule=nd.SGD(lr=0.1, momentum=0.9))
    with pytest.raises(nd.InvalidError, match=r"lazy variant.*push_rows"):
        table.push(embedding.weight.grad)


@pytest.fixture(params=["copy_to", "pull"])
def transfer(request, ps, connect):
    """Writes the state of one module into another."""

    def copy_message(source, target, **options):
        pub, sub = connect("udp")
        pub.send(source)
        return sub.recv().copy_to(target, **options)

    def pull_model(source, target, **options):
        ps.create("source", source)
        try:
            return ps.open("source").pull(out=target, **options)
        finally:
            ps.drop("source")

    return copy_message if request.param == "copy_to" else pull_model


def test_extra_state_and_hooks_are_loaded_as_by_load_state_dict(torch, transfer):
    class Counting(torch.nn.Module):
        def __init__(self, counts):
            super().__init__()
            self.counts = counts

        def get_extra_state(self):
            return torch.tensor(self.counts)

        def set_extra_state(self, state):
            self.counts = state.tolist()

    assert transfer(Counting([7, 8]), Counting([0])).counts == [7, 8]

    source, hooked = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    source(torch.randn(4, 2))
    hooked.register_state_dict_post_hook(
        lambda _, state, *__: state.update({name: it.clone() for name, it in state.items()})
    )
    torch.testing.assert_close(transfer(source, hooked).state_dict(), source.state_dict())
    linear = torch.nn.Linear(3, 2)
    torch.testing.assert_close(transfer(linear, torch.nn.LazyLinear(2)).weight, linear.weight)


def test_a_target_without_memory_is_refused(torch, transfer):
    source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")
    for out in [target, target.state_dict()]:
        with pytest.raises(TypeError, match="meta device"):
            transfer(source, out)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_module_casts_to_its_own_type(torch, transfer, dtype):
    source, dtype = torch.nn.Conv2d(40, 40, 8), getattr(torch, dtype)
    for layout in [torch.contiguous_format, torch.channels_last]:
        target = transfer(source, torch.nn.Conv2d(40, 40, 8).to(dtype, memory_format=layout))
        expected = copy.deepcopy(source).to(dtype).state_dict()
        torch.testing.assert_close(target.state_dict(), expected, rtol=0, atol=0)


def test_strict_false_skips_names_but_not_all_of_them(torch, transfer):
    source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(nd.InvalidError, match='lacks "bias"'):
        transfer(source, target)
    assert not torch.equal(target.weight, source.weight)
    assert torch.equal(transfer(source, target, strict=False).weight, source.weight)
    with pytest.raises(nd.InvalidError, match="none of the 2 names"):
        transfer(source, torch.nn.Sequential(target), strict=False)


def test_named_parameters_stand_for_a_dict(torch, transfer):
    source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    transfer(source.named_parameters(), list(target.named_parameters()))
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    with pytest.raises(TypeError, match=r"named_parameters\(\)"):
        transfer(source.parameters(), target)


def test_a_dtensor_is_refused_by_name(torch, transfer):
    import torch.distributed as distributed
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Replicate()])
        for source, target in [(sharded, torch.ones(2)), (torch.ones(2), sharded)]:
            with pytest.raises(TypeError, match=r"DTensor.*full_tensor"):
                transfer({"w": source}, {"w": target})
    finally:
        distributed.destroy_process_group()


def test_small_floats_keep_their_bits_through_a_model_and_a_file(torch, ps, transfer, tmp_path):
    from safetensors.torch import load_file, save_file

    names = ["e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz"]
    bits = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    dtypes = [*(getattr(torch, f"float8_{name}") for name in names), torch.float4_e2m1fn_x2]
    state = {str(dtype): bits.clone().view(dtype) for dtype in dtypes}
    save_file(state, tmp_path / "in.safetensors")
    model = ps.load("w", tmp_path / "in.safetensors")
    model.save(tmp_path / "out.safetensors")
    blank = {name: torch.zeros_like(bits).view(value.dtype) for name, value in state.items()}
    saved = load_file(tmp_path / "out.safetensors")
    for result in [nd.to_torch(model.pull()), transfer(state, blank), saved]:
        for name, value in state.items():
            assert result[name].dtype == value.dtype
            assert torch.equal(result[name].view(torch.uint8), bits)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("prefix", ["", "udp://"])
def test_a_write_to_a_version_changes_no_other(torch, prefix):
    shape = (1000, 100)
    with nd.Node() as node, nd.connect(prefix + node.address) as ps:
        model = ps.create("w", {"rows": np.zeros(shape, "f4"), "still": np.zeros(shape, "f4")})
        follower, versions = model.follow(timeout=60), []
        for row in range(4):
            versions.append(follower.recv())
            if row < 3:
                for name in versions[-1]:
                    torch.from_numpy(versions[-1][name]).add_(100)
            model.push_rows([row], np.ones((1, 100), "f4"), tensor="rows")
        torch.from_numpy(model.pull()["still"]).add_(100)
        assert (versions[3]["rows"].sum(), versions[3]["still"].sum()) == (300, 0)
        assert all((version["still"] == 100).all() for version in versions[:3])
        assert not model.pull()["still"].any()

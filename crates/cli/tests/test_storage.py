"""serve --data, save and load."""

import json
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

GRADIENTS = np.random.default_rng(1).normal(size=(10, 200, 100)).astype("f4")
ADAM = ["--shape", "200,100", "--init", "normal", "--rule", "adam", "--lr", 0.01]


def serve(ndwire, address, *flags, data="data", **streams):
    """Returns the process, and what it says of the models that it has found."""
    node = ndwire.start("serve", "--listen", address, "--data", data, "--json", *flags, **streams)
    return node, json.loads(node.stdout.readline())["models"]


def kill(node):
    node.kill()
    node.wait()


def train(model, gradients):
    for gradient in gradients:
        model.run("push", gradient)
    return model.pull()


@pytest.mark.parametrize("flags", [[], ["--max-journal", 0]])
def test_five_adam_steps_a_kill_and_five_more_are_ten(ndwire, node, address, flags):
    expected = train(ndwire.model(node).create(*ADAM), GRADIENTS)
    stored, _ = serve(ndwire, address, *flags)
    model = ndwire.model(address).create(*ADAM)
    train(model, GRADIENTS[:5])
    kill(stored)
    _, found = serve(ndwire, address, *flags)
    assert found == [{"name": "w", "version": 5, "went_back": False}]
    assert train(model, GRADIENTS[5:]).tobytes() == expected.tobytes()


def test_checkpoints_alone_lose_nothing_at_sigterm_and_say_what_a_kill_cost(ndwire, address):
    flags = ["--checkpoints-only", "1h"]
    node, _ = serve(ndwire, address, *flags)
    model = ndwire.model(address).create("--shape", "200,100")
    saved = train(model, GRADIENTS[:2])
    node.send_signal(signal.SIGTERM)
    ndwire.finish(node)
    (checkpoint,) = Path("data").glob("*/*.safetensors")
    np.testing.assert_array_equal(load_file(checkpoint)["values/"], saved, strict=True)

    node, found = serve(ndwire, address, *flags)
    assert found == [{"name": "w", "version": 2, "went_back": False}]
    train(model, GRADIENTS[2:3])
    kill(node)
    node = ndwire.start("serve", "--listen", address, "--data", "data")
    assert "kept in data" in node.stdout.readline()
    assert node.stdout.readline() == 'model "w" went back to version 2\n'
    np.testing.assert_array_equal(model.pull(), saved)


def test_a_folder_that_cannot_be_used_is_named(ndwire, address):
    serve(ndwire, address)
    Path("file").touch()
    for folder, words in [("data", "another node is using"), ("file/data", "Not a directory")]:
        error = ndwire.fails("serve", "--listen", "127.0.0.1:0", "--data", folder)
        assert f"{folder}: {words}" in error


def push_until_the_disk_is_full(ndwire, node, address, cause):
    """Returns the model, and its values without the push that may count and with it."""
    model = ndwire.model(address).create("--shape", 10_000, "--dtype", "i64")
    for count in range(100):
        push = model.start("push", np.ones(10_000, "i8"))
        _, error = push.communicate()
        if push.returncode:
            assert cause in error and "may or may not count" in error
            assert cause in ndwire.finish(node, 1) and count > 2
            return model, [{count}, {count + 1}]
    pytest.fail("the disk never filled")


def test_a_journal_that_cannot_grow_ends_the_node_and_loses_nothing(ndwire, address):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    node, _ = serve(ndwire, address, preexec_fn=limit, restore_signals=False)
    model, allowed = push_until_the_disk_is_full(ndwire, node, address, "File too large")
    serve(ndwire, address)
    assert set(model.pull()) in allowed


@pytest.mark.heavy("root")
def test_a_full_disk_is_an_error_that_destroys_nothing(ndwire, address):
    Path("data").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", "data"], check=True)
    try:
        node, _ = serve(ndwire, address)
        large = ndwire.model(address, "large")
        assert "No space left" in large.fails("create", "--from", np.ones(1 << 20))
        model, allowed = push_until_the_disk_is_full(ndwire, node, address, "No space left")
        subprocess.run(["mount", "-o", "remount,size=4m", "data"], check=True)
        _, found = serve(ndwire, address)
        assert [it["name"] for it in found] == ["w"] and set(model.pull()) in allowed
    finally:
        subprocess.run(["umount", "--lazy", "data"], check=True)


def test_a_saved_model_goes_on_on_other_nodes(ndwire, node):
    several = ndwire.model(",".join(ndwire.serve() for _ in range(3))).create(*ADAM)
    halfway = train(several, GRADIENTS[:5])
    assert several.json("save", "w.safetensors")["version"] == 5
    saved = load_file("w.safetensors")
    assert saved.keys() == {"array", "optimizer.0.array", "optimizer.1.array"}
    np.testing.assert_array_equal(saved["array"], halfway, strict=True)

    one = ndwire.model(node)
    assert one.json("load", "w.safetensors")["version"] == 5
    assert "drop it first" in one.fails("load", "w.safetensors")
    assert train(one, GRADIENTS[5:]).tobytes() == train(several, GRADIENTS[5:]).tobytes()


def test_any_safetensors_file_loads_and_a_bad_one_makes_nothing(ndwire, node):
    model = ndwire.model(node)
    save_file({"a": np.arange(3)}, "plain.safetensors")
    save_file({"a": np.arange(3)}, "newer.safetensors", {"ndwire": '{"format": 3}'})
    Path("short.safetensors").write_bytes(Path("plain.safetensors").read_bytes()[:-1])
    assert "it has format 3" in model.fails("load", "newer.safetensors")
    assert "short.safetensors" in model.fails("load", "short.safetensors")
    model.run("load", "plain.safetensors")
    assert model.pull_all()["a"].tolist() == [0, 1, 2]
    assert "missing/w.safetensors" in model.fails("save", "missing/w.safetensors")


@pytest.mark.heavy("PyTorch")
def test_pytorch_opens_a_saved_model(ndwire, node):
    import safetensors.torch
    import torch

    def module():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    original, copy = module(), module()
    safetensors.torch.save_file(original.state_dict(), "start.safetensors")
    ndwire.model(node).create("--from", "start.safetensors").run("save", "w.safetensors")
    copy.load_state_dict(safetensors.torch.load_file("w.safetensors"))
    assert all(map(torch.equal, original.state_dict().values(), copy.state_dict().values()))

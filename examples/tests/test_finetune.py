"""Pretrained models on two hosts with a key, beside DistributedDataParallel.

NDWIRE_FINETUNE_STEPS sets the length of each run.
"""

import os
import re
import shutil
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.heavy("PyTorch, transformers, timm, their weights and root")

STEP_COUNT = int(os.environ.get("NDWIRE_FINETUNE_STEPS", "3"))

# It prints a checksum of each version that it gets.
FOLLOWER = """
import sys, time, zlib
import ndwire as nd

ps = nd.connect(sys.argv[1], timeout=300)
while not any(node["models"] for node in ps.status()):
    time.sleep(0.2)
for version in ps.open(sys.argv[2]).follow():
    checksum = sum(zlib.crc32(array.reshape(-1).view("u1")) for array in version.values())
    print("version", version.version, "checksum", checksum)
"""


class Run(NamedTuple):
    saved_path: Path
    state: dict
    losses: list
    initial_state: dict
    expected_state: dict
    expected_losses: list


def download(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def finish_workers(workers):
    outputs = [worker.finish() for worker in workers]
    return [float(loss) for output in outputs for loss in re.findall(r"loss (\S+)", output)]


def read_state(path, names):
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(file.metadata().get(name, name)) for name in names}


@pytest.fixture
def run_finetune(hosts, key_file, tmp_path):
    import torch
    from finetune import GPT2, RESNET

    variables = {"NDWIRE_KEY_FILE": key_file, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "wire"}
    servers = ",".join(f"{host.address}:7200" for host in hosts)

    def start_node(host):
        serve = [sys.executable, "-m", "ndwire", "serve", "--listen", f"{host.address}:7200"]
        serve += ["--data", tmp_path / "data" / host.address]
        node = host.start("sh", "-c", 'echo "pid $$"; exec "$@"', "sh", *serve, **variables)
        return node, node.expect(r"^pid (\d+)")[1]

    def start_workers(command, flags, output_path):
        flags = [*flags, "--workers", 2, "--steps", STEP_COUNT]
        return [
            host.start(sys.executable, *command, *flags, "--worker", worker, *out, **variables)
            for worker, (host, out) in enumerate(
                zip(hosts, [["--out", output_path], []], strict=True)
            )
        ]

    def run_finetune(task, *flags):
        download(GPT2 if task == "gpt2" else RESNET)
        saved_path, reference_path = tmp_path / "model.safetensors", tmp_path / "reference.pt"
        _, (node, node_pid) = map(start_node, hosts)
        follower = hosts[1].start(sys.executable, "-c", FOLLOWER, servers, task, **variables)
        workers = start_workers(["finetune.py", task, servers], flags, saved_path)
        workers[0].expect(f"^step {STEP_COUNT // 2}:")
        hosts[1].signal("KILL", node_pid)
        node.process.wait(60)
        start_node(hosts[1])
        losses = finish_workers(workers)
        checksum = int(follower.expect(rf"^version {STEP_COUNT} checksum (\d+)$")[1])

        reference = ["-m", "tests.ddp_reference", task, f"{hosts[0].address}:7300"]
        expected_losses = finish_workers(start_workers(reference, flags, reference_path))
        initial_state, expected_state = torch.load(reference_path)
        state = read_state(saved_path, expected_state)
        as_bytes = [value.reshape(-1).view(torch.uint8).numpy() for value in state.values()]
        assert checksum == sum(map(zlib.crc32, as_bytes))
        assert len(losses) == len(expected_losses) == 2 * STEP_COUNT
        return Run(saved_path, state, losses, initial_state, expected_state, expected_losses)

    yield run_finetune
    # pytest keeps the directories of past runs, and these hold gigabytes.
    shutil.rmtree(tmp_path / "data", ignore_errors=True)
    for path in [*tmp_path.glob("*.safetensors"), *tmp_path.glob("*.pt")]:
        path.unlink()


def measure_errors(run):
    """For each tensor, its distance from DDP's, as a share of how far DDP's has moved.

    A tensor that DDP has not moved must be equal.
    """
    errors = {}
    for name, expected in run.expected_state.items():
        error = (run.state[name].double() - expected.double()).norm().item()
        change = (run.initial_state[name].double() - expected.double()).norm().item()
        errors[name] = error / change if change else float("inf") if error else 0.0
    print(f"largest error {max(errors.values()):.2e} in {max(errors, key=errors.get)}")
    loss_errors = [abs(a - b) for a, b in zip(run.losses, run.expected_losses, strict=True)]
    print(f"largest error of a loss {max(loss_errors):.2e}")
    return errors


def has_moved(run, name):
    return not run.state[name].equal(run.initial_state[name])


def test_gpt2_matches_ddp_and_its_file_loads_tied(run_finetune, tmp_path):
    import torch
    from finetune import GPT2
    from transformers import AutoModelForCausalLM

    run = run_finetune("gpt2")
    assert max(measure_errors(run).values()) < 1e-2
    assert run.losses == pytest.approx(run.expected_losses, abs=1e-3)
    assert has_moved(run, "transformer.wte.weight")

    shutil.copy(download(GPT2) / "config.json", tmp_path)
    loaded, expected = map(AutoModelForCausalLM.from_pretrained, [tmp_path, download(GPT2)])
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    tokens = torch.arange(1000, 1016)[None]
    with torch.no_grad():
        assert not torch.allclose(loaded(tokens).logits, expected(tokens).logits, atol=1e-2)
        expected.load_state_dict(run.expected_state)
        torch.testing.assert_close(
            loaded(tokens).logits, expected(tokens).logits, rtol=0, atol=1e-3
        )


def test_resnet_matches_ddp_with_its_buffers_and_its_frozen_stem(run_finetune):
    run = run_finetune("resnet")
    assert max(measure_errors(run).values()) < 1e-2
    assert run.losses == pytest.approx(run.expected_losses, abs=1e-3)
    assert has_moved(run, "bn1.running_mean") and not has_moved(run, "conv1.weight")


def test_bfloat16_weights_follow_float32_masters(run_finetune):
    # Most processors multiply bfloat16 matrices slowly.
    run = run_finetune("gpt2", "--dtype", "bfloat16", "--tokens", 8)
    errors = measure_errors(run)
    assert run.losses == pytest.approx(run.expected_losses, abs=5e-2)
    # A step is below the precision of most of these weights, so they move only through masters.
    assert errors["transformer.h.0.mlp.c_fc.weight"] < 0.3

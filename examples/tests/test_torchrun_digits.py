import re
import sys

import pytest

pytestmark = pytest.mark.heavy("PyTorch, scikit-learn and root")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
STEPS = 100
TOLERANCE = 1e-5
MODEL_BYTES = 4 * (64 * 512 + 512 + 512 * 10 + 10)

# The first worker has the node, and leaves the block well before the second one's last call.
STRAGGLER = """
import sys, time
from pathlib import Path
from torchrun_digits import cluster

left = Path(sys.argv[1])
with cluster("127.0.0.1") as client:
    model = client.create("w", [1.5])
    if client.worker == 0:
        left.touch()
    else:
        while not left.exists():
            time.sleep(0.01)
        time.sleep(2)
        print("pulled", model.pull(timeout=20))
"""


def train_alone(last_share_counts=1):
    """The weights that torch.optim gives, if a quarter of the last batch counts that often."""
    import torch
    from torchrun_digits import batches, digits, network

    (images, labels), net = digits(), network()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(batches(STEPS), start=1):
        losses = torch.nn.functional.cross_entropy(
            net(images[batch]), labels[batch], reduction="none"
        )
        counts = torch.ones_like(losses)
        if step == STEPS:
            counts[::4] = last_share_counts
        optimizer.zero_grad()
        (losses * counts).mean().backward()
        optimizer.step()
    return net.state_dict()


def distance(expected, weights):
    return max((weights[name] - values).abs().max().item() for name, values in expected.items())


def check_training(output, file):
    from safetensors.torch import load_file

    assert float(re.search(rf"version {STEPS}: held-out accuracy (\S+)", output)[1]) > 0.85
    assert distance(train_alone(), load_file(file)) < TOLERANCE


def holdings(output):
    return {host: int(size) for host, size in re.findall(r"(\S+):\d+ holds (\d+) bytes", output)}


@pytest.mark.parametrize("counts", [0, 2], ids=["dropped", "doubled"])
def test_one_wrong_gradient_would_break_the_tolerance(counts):
    # The last step's has had the least time to tell.
    assert distance(train_alone(), train_alone(counts)) > 20 * TOLERANCE


def test_three_workers_on_one_host_match_one_process(host, tmp_path):
    file = tmp_path / "digits.safetensors"
    example = ["torchrun_digits.py", "--steps", STEPS, "--out", file]
    output = host.run(*TORCHRUN, "--standalone", "--nproc-per-node", 3, *example)

    check_training(output, file)
    assert holdings(output) == {"127.0.0.1": MODEL_BYTES}


def test_a_node_stays_for_the_last_worker(host, tmp_path):
    script = ["--no-python", sys.executable, "-c", STRAGGLER, tmp_path / "left"]
    assert "pulled [1.5]" in host.run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, *script)


def test_four_workers_on_two_hosts_with_a_key_match_one_process(hosts, key_file, tmp_path):
    file = tmp_path / "digits.safetensors"
    example = ["torchrun_digits.py", "--steps", STEPS, "--out", file]
    torchrun = [*TORCHRUN, "--nnodes", 2, "--master-addr", "first", "--nproc-per-node", 2]
    runs = [
        host.start(*torchrun, "--node-rank", rank, *example, NDWIRE_KEY_FILE=key_file)
        for rank, host in enumerate(hosts)
    ]
    output, _ = (run.finish() for run in runs)

    check_training(output, file)
    held = holdings(output)
    assert list(held) == [host.address for host in hosts]
    assert sum(held.values()) == MODEL_BYTES
    assert min(held.values()) > MODEL_BYTES / 3
    # In each step a host sends two workers' gradients for the other's part, and its own part to
    # the other's two workers.
    for host in hosts:
        assert host.bytes_sent() > STEPS * 2 * MODEL_BYTES

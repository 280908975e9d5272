"""Data-parallel training under torchrun, with a node on each host and a worker in each process.

On one host, where the node listens on loopback:

    torchrun --standalone --nproc-per-node 2 torchrun_digits.py

On two, run this on each, with a copy of one key from `ndwire keygen team.key`:

    NDWIRE_KEY_FILE=team.key torchrun --nnodes 2 --node-rank 0_OR_1 --master-addr FIRST_HOST \\
        --nproc-per-node 2 torchrun_digits.py

It needs PyTorch and scikit-learn, whose digits are E. Alpaydin and C. Kaynak's "Optical
Recognition of Handwritten Digits", from the UCI Machine Learning Repository.
"""

import argparse
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import ndwire as nd
import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.distributed.rendezvous import rendezvous

BATCH = 64
TRAINING = 1500  # The other 297 images are held out.
TIMEOUT = 120.0


def digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 10))


def batches(steps: int) -> Tensor:
    """The images of each step. They are the same for any number of workers."""
    return torch.randint(TRAINING, (steps, BATCH), generator=torch.Generator().manual_seed(0))


def own_address() -> str:
    """The address from which this host reaches the first one."""
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        return "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], 1))  # This picks a route and sends nothing.
        return str(probe.getsockname()[0])


@contextmanager
def cluster(host: str) -> Iterator[nd.Client]:
    """Starts a node on each host, and keeps it until every worker has left the block."""
    store, rank, workers = next(rendezvous("env://", timeout=timedelta(seconds=TIMEOUT)))
    node = nd.Node(f"{host}:0") if os.environ["LOCAL_RANK"] == "0" else None
    if node:
        store.set(f"node/{os.environ['GROUP_RANK']}", node.address)
    hosts = range(int(os.environ["GROUP_WORLD_SIZE"]))
    servers = [store.get(f"node/{index}").decode() for index in hosts]

    with nd.connect(servers, worker=rank, timeout=TIMEOUT) as client:
        yield client

    store.set(f"done/{rank}", "")
    if node:
        store.wait([f"done/{worker}" for worker in range(workers)])
        node.close()


def train(client: nd.Client, steps: int, out: str | None) -> None:
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    images, labels = digits()
    net = network()
    model = client.create("digits", net, updater=nd.Sync(workers), rule=nd.SGD(0.1, momentum=0.9))
    model.pull(out=net)  # The first worker to create the model chose its values.

    for batch in batches(steps):
        share = batch[rank::workers]
        loss = nn.functional.cross_entropy(net(images[share]), labels[share], reduction="sum")
        net.zero_grad()
        # The nodes take the mean over the workers, whose shares may differ in size.
        (loss * workers / BATCH).backward()  # type: ignore[no-untyped-call]
        model.push_pull({name: it.grad for name, it in net.named_parameters()}, out=net)

    if rank == 0:
        right = net(images[TRAINING:]).argmax(dim=1) == labels[TRAINING:]
        print(f"version {model.version}: held-out accuracy {right.float().mean():.3f}")
        for node in client.status():
            print(f"{node['address']} holds {sum(it['bytes'] for it in node['models'])} bytes")
        if out:
            model.save(out)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on the digits. Start it with torchrun.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--host", help="where to listen, if not on the route to the first host")
    parser.add_argument("--out", help="a .safetensors file for the trained model")
    args = parser.parse_args()
    with cluster(args.host or own_address()) as client:
        train(client, args.steps, args.out)


if __name__ == "__main__":
    main()

"""A recommender whose embeddings are tables on two nodes. A step moves only its batch's rows.

With two nodes of its own, on loopback:

    python embeddings.py

With nodes on other hosts, and as many workers at once as you like:

    ndwire keygen team.key                                      # copy it to each host
    ndwire serve --listen 0.0.0.0:7200 --key-file team.key      # on host1 and host2
    NDWIRE_KEY_FILE=team.key python embeddings.py --servers host1:7200,host2:7200
"""

import argparse
from contextlib import ExitStack

import ndwire as nd
import numpy as np
from numpy.typing import NDArray

USERS, ITEMS = 2000, 500
WIDTH = 16
BATCH = 1024
NOISE = 0.1

Ids = NDArray[np.uint64]


class Ratings:
    """Made-up ratings: hidden tastes times hidden traits, and noise. Ids are any 64 bits."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.users = rng.integers(2**64, size=USERS, dtype=np.uint64)
        self.items = rng.integers(2**64, size=ITEMS, dtype=np.uint64)
        self.scores = rng.normal(size=(USERS, 4)) @ rng.normal(size=(4, ITEMS)) / 2

    def batch(self, rng: np.random.Generator) -> tuple[Ids, Ids, NDArray[np.float32]]:
        user, item = rng.integers(USERS, size=BATCH), rng.integers(ITEMS, size=BATCH)
        ratings = rng.normal(self.scores[user, item], NOISE)
        return self.users[user], self.items[item], ratings.astype(np.float32)


def step(model: nd.Model, users: Ids, items: Ids, ratings: NDArray[np.float32]) -> float:
    """Learns from one batch. Returns the mean squared error that it had before."""
    tastes = model.pull_rows(users, tensor="users")
    traits = model.pull_rows(items, tensor="items")
    error = (tastes * traits).sum(axis=1, keepdims=True) - ratings[:, None]
    # Both tables change in one update. The nodes sum the gradients of a repeated id.
    model.push({"users": nd.Rows(users, error * traits), "items": nd.Rows(items, error * tastes)})
    return float(np.mean(error**2))


def train(client: nd.Client, steps: int) -> None:
    table = nd.Table(WIDTH, init=nd.Normal(std=0.1))
    model = client.create("ratings", {"users": table, "items": table}, rule=nd.Adagrad(lr=0.2))
    ratings, rng = Ratings(), np.random.default_rng()
    for number in range(1, steps + 1):
        loss = step(model, *ratings.batch(rng))
        if number == 1 or number % 50 == 0:
            print(f"step {number}: loss {loss:.4f}")
    for node in client.status():
        rows = sum(it["table_rows"] for it in node["models"] if it["name"] == model.name)
        print(f"{node['address']} holds {rows} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains embeddings that are kept on nodes.")
    parser.add_argument("--servers", help="HOST:PORT of each node, with commas between")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    with ExitStack() as stack:
        servers = args.servers or [stack.enter_context(nd.Node()).address for _ in range(2)]
        train(stack.enter_context(nd.connect(servers)), args.steps)


if __name__ == "__main__":
    main()

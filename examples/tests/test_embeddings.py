import re
import sys

import ndwire as nd
import numpy as np
from embeddings import ITEMS, NOISE, USERS, Ratings


def test_the_loss_falls_and_both_nodes_hold_rows(start):
    output = start(sys.executable, "embeddings.py").finish()

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[0] > 0.7
    assert losses[-1] < 3 * NOISE**2
    rows = [int(count) for count in re.findall(r"holds (\d+) rows", output)]
    assert len(rows) == 2
    assert sum(rows) == USERS + ITEMS
    assert min(rows) > sum(rows) / 3


def test_two_workers_train_one_model_on_nodes_with_a_key(start, key_file):
    with nd.Node(key_file=key_file) as first, nd.Node(key_file=key_file) as second:
        servers = f"udp://{first.address},udp://{second.address}"
        command = [sys.executable, "embeddings.py", "--servers", servers, "--steps", 150]
        for worker in [start(*command, NDWIRE_KEY_FILE=key_file) for _ in range(2)]:
            worker.finish()

        with nd.connect(servers, key_file=key_file) as client:
            model, ratings = client.open("ratings"), Ratings()
            tastes = model.pull_rows(ratings.users, tensor="users")
            traits = model.pull_rows(ratings.items, tensor="items")
            assert model.version == 300

    assert np.mean((tastes @ traits.T - ratings.scores) ** 2) < 2 * NOISE**2

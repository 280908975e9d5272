"""Q-learning under Ray: actors follow the weights, and stream their experience to a learner.

The nodes and the actors are Ray actors. Kill any of their processes, and Ray starts it again
while the run goes on. On one host, where ndwire keeps to loopback (Ray opens ports of its own):

    python ray_maze.py --data maze-data

On a cluster, give `ray start` on each host the same key, from `ndwire keygen team.key`:

    export NDWIRE_KEY_FILE=/etc/ndwire/team.key
    ray start ...
    python ray_maze.py --data /var/lib/maze --cluster auto

A later run with the same `--data` goes on where the last one stopped. It needs Ray.
"""

import argparse
import os
from collections import Counter
from pathlib import Path
from typing import Any

import ndwire as nd
import numpy as np
import ray
from numpy.typing import NDArray

MAZE = (
    "###############",
    "#S  #     #   #",
    "### # ### # # #",
    "#   #   #   # #",
    "# ##### ##### #",
    "#       #     #",
    "# ### ### ### #",
    "#   #     #G  #",
    "###############",
)
CELLS = "".join(MAZE)
START, GOAL = CELLS.index("S"), CELLS.index("G")
FREE = [cell for cell, mark in enumerate(CELLS) if mark in "S "]
MOVES = (-1, 1, -len(MAZE[0]), len(MAZE[0]))
ROLLOUT = 200
TIMEOUT = 120.0  # Longer than Ray takes to restart a node, since calls wait for it.


def move(cell: int, action: int) -> int:
    target = cell + MOVES[action]
    return cell if CELLS[target] == "#" else target


def rollout(weights: nd.Message, rng: np.random.Generator) -> dict[str, NDArray[np.int64]]:
    """Short walks that take the best action, and at times the one that was tried least."""
    best, rarest = weights["q"].argmax(axis=1), weights["tries"].argmin(axis=1)
    cell, steps = GOAL, []
    for step in range(ROLLOUT):
        if cell == GOAL or step % 10 == 0:
            cell = int(rng.choice(FREE))
        action = rarest[cell] if rng.random() < 0.2 else best[cell]
        steps.append((cell, action, cell := move(cell, action)))
    return dict(zip(("cell", "action", "next"), np.array(steps).T, strict=True))


def update(q: NDArray[np.float32], experience: nd.Message) -> dict[str, NDArray[Any]]:
    """What to add to the model. Each step costs 1."""
    taken = experience["cell"], experience["action"]
    change, tries = np.zeros_like(q), np.zeros(q.shape, np.int64)
    change[taken] = 0.5 * (q[experience["next"]].max(axis=1) - 1 - q[taken])
    np.add.at(tries, taken, 1)
    return {"q": change, "tries": tries}


def outcome(q: NDArray[np.float32]) -> str:
    cell = START
    for steps in range(len(FREE) + 1):
        if cell == GOAL:
            return f"reaches the goal in {steps} steps"
        cell = move(cell, int(q[cell].argmax()))
    return "gets lost"


class Server:
    """A node that comes back with its data, and at the address that its clients know."""

    def __init__(self, host: str, data: Path) -> None:
        note = data.with_suffix(".address")
        self.node = nd.Node(note.read_text() if note.exists() else f"{host}:0", data=data)
        if not note.exists():
            note.write_text(self.node.address)

    def address(self) -> str:
        return self.node.address

    def describe(self) -> str:
        versions = [model["version"] for model in self.node.recovered]
        return f"pid {os.getpid()}, " + (f"recovered version {versions[0]}" if versions else "new")

    def close(self) -> None:
        self.node.close()


class Actor:
    """Has no state to lose: a follower starts with the current version."""

    def run(self, index: int, servers: list[str], learner: str, updates: int) -> None:
        rng = np.random.default_rng()
        with nd.connect(servers, timeout=TIMEOUT) as client, nd.Publisher(learner) as publisher:
            for weights in client.open("maze").follow(timeout=TIMEOUT):
                if weights.version and weights.version >= updates:
                    return
                publisher.send(rollout(weights, rng), meta={"actor": index, "pid": os.getpid()})


def learn(model: nd.Model, inbox: nd.Subscriber, updates: int) -> None:
    weights = model.pull()
    rollouts: Counter[str] = Counter()
    done = model.version
    while done < updates:
        try:
            experience = inbox.recv()
        except nd.LossError as error:
            print(f"going on without an actor: {error}")
            continue
        # If a node dies during this call, the call waits for it, and counts once.
        weights = model.push_pull(update(weights["q"], experience))
        done += 1

        actor = "actor {actor}: pid {pid}".format_map(experience.meta)
        rollouts[actor] += 1
        if rollouts[actor] == 1:
            print(f"{actor}, first heard at update {done}")
        if done % 100 == 0:
            print(f"update {done}: {outcome(weights['q'])}")

    for actor, count in rollouts.items():
        print(f"{actor}, gave {count} rollouts")
    tries = model.aggregate("sum", tensor="tries")
    print(f"version {model.version} has learnt from {tries} steps and {outcome(weights['q'])}")


def start_server(index: int, data: Path, is_local: bool) -> Any:
    hosts = [host for host in ray.nodes() if host["Alive"]]  # type: ignore[no-untyped-call]
    hosts.sort(key=lambda host: host["NodeManagerAddress"])
    host = hosts[index % len(hosts)]
    # A restart must be on the same host, which has the folder and the address.
    pinned = {"ray.io/node-id": host["NodeID"]}
    server = ray.remote(Server).options(max_restarts=5, max_task_retries=5, label_selector=pinned)
    address = "127.0.0.1" if is_local else host["NodeManagerAddress"]
    return server.remote(address, data / f"node-{index}")


def start_actor(index: int, servers: list[str], learner: str, updates: int) -> Any:
    actor: Any = ray.remote(Actor).options(max_restarts=5, scheduling_strategy="SPREAD").remote()
    # Ray calls `run` again in the new process.
    return actor.run.options(max_task_retries=5).remote(index, servers, learner, updates)


def describe(nodes: list[Any]) -> None:
    for index, node in enumerate(nodes):
        print(f"node {index}: {ray.get(node.describe.remote(), timeout=TIMEOUT)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Learns the way through a maze, under Ray.")
    parser.add_argument("--data", type=Path, required=True, help="a folder for the nodes")
    parser.add_argument("--cluster", help="a Ray cluster's address, or auto")
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=1000)
    args = parser.parse_args()

    if args.cluster:
        ray.init(args.cluster)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    else:
        ray.init("local", include_dashboard=False, object_store_memory=80 << 20)
        host = "127.0.0.1"
    nodes = [start_server(it, args.data.resolve(), not args.cluster) for it in range(args.nodes)]
    servers = ray.get([node.address.remote() for node in nodes], timeout=TIMEOUT)
    describe(nodes)

    # A model this small would lie on one node, unless it is cut into blocks.
    shape, blocks = (len(CELLS), len(MOVES)), (8, len(MOVES))
    tensors = {
        "q": nd.Tensor(shape, "float32", blocks=blocks),
        "tries": nd.Tensor(shape, "int64", blocks=blocks),
    }
    with (
        nd.connect(servers, timeout=TIMEOUT) as client,
        # Only each actor's newest rollout is kept, so that no stale experience queues up.
        nd.Subscriber(f"udp://{host}:0", latest=True, timeout=TIMEOUT) as inbox,
    ):
        model = client.create("maze", tensors, rule=nd.Add())
        runs = [start_actor(it, servers, inbox.channel, args.updates) for it in range(args.actors)]
        learn(model, inbox, args.updates)
        # The actors stop at the last version. One that is stuck ends with the job.
        stopped, _ = ray.wait(runs, num_returns=len(runs), timeout=5)
        ray.get(stopped)

    describe(nodes)
    ray.get([node.close.remote() for node in nodes], timeout=TIMEOUT)


if __name__ == "__main__":
    main()

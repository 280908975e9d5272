import re
import sys

import pytest

pytestmark = pytest.mark.heavy("Ray and root")

# Ray's socket paths must be short. A test host's /dev/shm goes with it.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm"}
UPDATES = 1500
ROLLOUT = 200
SHORTEST_WAY = 28


def check_result(output, updates):
    """Each update adds its steps to counts on both nodes, so one lost or repeated would show."""
    steps, way = updates * ROLLOUT, f"reaches the goal in {SHORTEST_WAY} steps"
    assert f"version {updates} has learnt from {steps} steps and {way}\n" in output


def test_the_run_outlives_killed_nodes_a_killed_actor_and_a_frozen_one(host, tmp_path):
    example = [sys.executable, "ray_maze.py", "--data", tmp_path / "data", "--updates", UPDATES]
    run = host.start(*example, **RAY)
    nodes = [run.expect(rf"^node {index}: pid (\d+), new")[1] for index in range(2)]

    # With one actor frozen, only a restart of the other lets the run go on.
    first, frozen = run.expect(r"^actor (\d): pid (\d+), first heard").groups()
    host.signal("STOP", frozen)
    other = 1 - int(first)
    killed = run.expect(rf"^actor {other}: pid (\d+), first heard")[1]
    host.signal("KILL", killed)
    pattern = rf"^actor {other}: pid (?!{killed},)(\d+), first heard at update (\d+)\n"
    restarted, back_at = run.expect(pattern).groups()
    marks = [(int(back_at) // 100 + ahead) * 100 for ahead in (1, 2)]
    for node, mark in zip(nodes, marks, strict=True):
        run.expect(rf"^update {mark}:")
        host.signal("KILL", node)
    output = run.finish()

    check_result(output, UPDATES)
    assert int(re.search(rf"pid {restarted}, gave (\d+)", output)[1]) > 100
    recovered = re.findall(r"node \d: pid (\d+), recovered version (\d+)", output)
    for (pid, version), old_pid, mark in zip(recovered, nodes, marks, strict=True):
        assert pid != old_pid
        assert mark <= int(version) < UPDATES


def test_a_cluster_of_two_hosts_with_a_key_goes_on_from_an_earlier_run(hosts, key_file, tmp_path):
    first = hosts[0]
    variables = {**RAY, "NDWIRE_KEY_FILE": key_file}
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    ray += [f"--object-store-memory={80 << 20}"]
    roles = [["--head", "--include-dashboard=false"], [f"--address={first.address}:6379"]]
    for host, role in zip(hosts, roles, strict=True):
        daemon = host.start(*ray, *role, f"--node-ip-address={host.address}", **variables)
        daemon.expect("Ray runtime started")

    example = [sys.executable, "ray_maze.py", "--data", tmp_path / "data", "--cluster", "auto"]
    first.start(*example, "--updates", 100, **variables).finish()
    output = first.start(*example, "--updates", 1000, **variables).finish()

    assert output.count("recovered version 100\n") == 2 * len(hosts)
    check_result(output, 1000)
    for index, host in enumerate(hosts):
        note = tmp_path / "data" / f"node-{index}.address"
        assert note.read_text().startswith(f"{host.address}:")

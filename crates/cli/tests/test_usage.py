"""Help, completions, units, exit codes and pipes."""

import os
import signal
import subprocess

import numpy as np
import pytest

DONE, FAILED, MISUSED, INTERRUPTED = 0, 1, 2, 130


def test_each_exit_code_is_what_help_says(ndwire, channel):
    np.save("a.npy", np.ones(3))
    listed = ndwire.run("--help").split("Exit codes:")[1].split("\n\n")[0].strip().splitlines()
    assert [int(line.split()[0]) for line in listed] == [DONE, FAILED, MISUSED, INTERRUPTED]
    ndwire.fails("pub", channel, "a.npy", "--timeout", "50ms", status=FAILED)
    ndwire.fails("pub", channel, status=MISUSED)
    ndwire.fails("apply", "127.0.0.1:9", "w", "clip", 1, status=MISUSED)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_fails_only_a_command_that_has_an_end(ndwire, channel, number):
    np.save("a.npy", np.ones(3))
    sub = ndwire.start("sub", channel)
    pub = ndwire.start("pub", channel, "a.npy", "--repeat", 2, "--rate", "0.001Hz")
    sub.stdout.readline()
    pub.send_signal(number)
    assert "interrupted" in ndwire.finish(pub, INTERRUPTED)
    node = ndwire.start("serve", "--listen", "127.0.0.1:0")
    node.stdout.readline()
    node.send_signal(number)
    ndwire.finish(node, DONE)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    "line",
    ["--help", "completions zsh", "status {}", "follow {} w", "aggregate {} w sum", "keygen k"],
)
def test_a_closed_pipe_is_quiet(ndwire, node, closed_pipe, line):
    ndwire.model(node).create("--shape", 2)
    process = ndwire.start(*line.format(node).split(), stdout=closed_pipe)
    assert (process.communicate()[1], process.returncode) == ("", DONE)


@pytest.mark.parametrize("line", ["latency udp://127.0.0.1:0", "params --rows 9 --batch 1"])
def test_a_closed_pipe_does_not_cost_a_plot(ndwire, closed_pipe, line):
    flags = ("--duration", "10ms", "--plot", "times.svg")
    ndwire.finish(ndwire.start("bench", *line.split(), *flags, stdout=closed_pipe))
    assert os.path.getsize("times.svg") > 0


def test_a_warning_to_a_closed_pipe_is_no_failure(ndwire, closed_pipe):
    ndwire.run("keygen", "open.key")
    os.chmod("open.key", 0o644)
    flags = ("--count", 0, "--key-file", "open.key")
    ndwire.finish(ndwire.start("sub", "udp://127.0.0.1:0", *flags, stderr=closed_pipe))


def test_bash_completes_commands_flags_and_values(ndwire):
    def complete(*words):
        call = 'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _ndwire ndwire "${@: -1}" "${@: -2:1}"'
        script = f'{ndwire.run("completions", "bash")}\n{call}; echo "${{COMPREPLY[@]}}"'
        return subprocess.check_output(["bash", "-c", script, "-", "ndwire", *words], text=True)

    assert complete("agg") == "aggregate\n"
    assert complete("serve", "--ht") == "--http\n"
    assert complete("create", "--updater", "so") == "softsync\n"


def test_sizes_times_and_rates_take_units(ndwire, channel):
    np.save("a.npy", np.ones(1000))
    sub = ndwire.start("sub", channel, "--count", 3, "--max-message", "1MiB", "--timeout", "2min")
    ndwire.run("pub", channel, "a.npy", "--repeat", 3, "--rate", "1kHz", "--mtu", "1KiB")
    assert len(ndwire.finish(sub).splitlines()) == 3
    assert "30Hz" in ndwire.fails("pub", channel, "a.npy", "--rate", "fast", status=MISUSED)


def test_bench_takes_a_unit_for_its_mtu(ndwire, channel):
    assert ndwire.json("bench", "latency", channel, "--mtu", "8KiB", "--duration", "10ms")["count"]


def test_a_node_that_is_named_twice_is_shown_once(ndwire, node):
    other = ndwire.serve()
    nodes = ndwire.json("status", f"{node},{other},{node},udp://{node}")["nodes"]
    assert [it["address"] for it in nodes] == [node, other]


@pytest.mark.parametrize("updater", ["sync", "ssp --staleness 0"])
def test_a_mistyped_leave_takes_no_seat(ndwire, node, updater):
    model = ndwire.model(node).create("--shape", 2, "--workers", 2, "--updater", *updater.split())
    model.run("push", np.ones(2, "f4"), "--worker", 0)
    assert "worker 11 has never pushed" in model.fails("leave", "--worker", 11)
    assert "1 of 2 workers" in model.status()[0]["waiting_for"]
    model.run("leave", "--worker", 1)
    assert model.status()[0]["waiting_for"] is None


@pytest.mark.parametrize("flags", ["--encoding bf16", "--threshold 1 --remainder r.npz"])
def test_an_encoding_of_other_types_than_f32_is_never_silent(ndwire, node, flags):
    values = {"weights": np.ones(2, "f4"), "steps": np.ones(2, "i8")}
    model = ndwire.model(node).create("--from", ndwire.model(node).save(values))
    error = model.fails("push", {"steps": values["steps"]}, *flags.split())
    assert "for f32 only, and the update is steps i64" in error
    mixed = model.start("push", values, *flags.split())
    assert "travel as they are: steps i64" in mixed.communicate()[1]
    assert (mixed.returncode, model.status()[0]["version"]) == (DONE, 1)

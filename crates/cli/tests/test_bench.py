"""The plots and logs of bench, judged by an XML parser and by HdrHistogram's Python reader."""

import time
import uuid
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

SVG = "{http://www.w3.org/2000/svg}"
PARAMS = ["bench", "params", "--size", "1KiB", "--rows", 1000, "--batch", 10, "--duration", 0.1]


def assert_agree(nanos, figures):
    assert nanos.get_total_count() == figures["count"]
    assert nanos.get_max_value() / 1e3 == pytest.approx(figures["max_us"], rel=1e-3)
    assert nanos.get_mean_value() / 1e3 == pytest.approx(figures["mean_us"], rel=1e-3)


def read_plot(path):
    """Its words, and the points of each curve."""
    root = ElementTree.parse(path).getroot()
    lines = [it.get("points").split() for it in root.iter(f"{SVG}polyline")]
    curves = [[tuple(map(int, it.split(","))) for it in line] for line in lines if len(line) > 2]
    return [it.text.strip() for it in root.iter(f"{SVG}text")], curves


def test_the_log_holds_the_times_that_were_printed(ndwire, channel):
    started = time.time()
    figures = ndwire.json("bench", "latency", channel, "--duration", 0.2, "--log", "times.hlog")
    reader = HistogramLogReader("times.hlog", HdrHistogram(1, 3600 * 10**9, 3))
    nanos = reader.get_next_interval_histogram()
    assert_agree(nanos, figures)
    assert started <= reader.get_start_time_sec() <= time.time()
    assert reader.get_next_interval_histogram() is None


def test_the_plot_rises_with_the_percentile(ndwire, channel):
    flags = ["--rate", 2000, "--duration", 0.2, "--plot", "times.svg"]
    ndwire.run("bench", "latency", channel, *flags)
    words, [curve] = read_plot("times.svg")
    assert {"Round trips of 32 B", channel, "0%", "90%", "99%", "99.9%"} <= set(words)
    across, down = map(list, zip(*curve, strict=True))
    assert across == sorted(across)
    assert down == sorted(down, reverse=True)
    assert down[0] > down[-1]


def test_params_has_a_curve_and_a_tag_for_each_operation(ndwire):
    report = ndwire.json(*PARAMS, "--log", "times.hlog", "--plot", "times.svg")
    figures = {"dense": report["dense"], **{it: report["rows"][it] for it in ("pull", "push")}}
    lines = Path("times.hlog").read_text().splitlines()
    intervals = [it.removeprefix("Tag=").split(",") for it in lines if it.startswith("Tag=")]
    assert [tag for tag, *_ in intervals] == list(figures)
    for tag, *_, encoded in intervals:
        assert_agree(HdrHistogram.decode(encoded), figures[tag])
    assert set(figures) <= set(read_plot("times.svg")[0])


def test_a_file_that_cannot_be_written_is_named(ndwire, channel):
    flags = ["--duration", 0.01, "--plot", "absent/times.svg"]
    assert "cannot write absent/times.svg" in ndwire.fails("bench", "latency", channel, *flags)


def test_the_answering_end_has_nothing_to_report(ndwire, channel):
    error = ndwire.fails("bench", "latency", channel, "--role", "answer", "--log", "times.hlog")
    assert "only the end that measures" in error


def test_an_interrupted_run_leaves_no_model_on_the_nodes(ndwire, node):
    def versions():
        return [it["version"] for it in ndwire.json("status", node)["nodes"][0]["models"]]

    bench = ndwire.start("bench", "params", node, "--size", 8, "--duration", "1h")
    ndwire.wait_until(lambda: any(versions()))
    bench.terminate()
    ndwire.finish(bench, 130)
    assert versions() == []


def test_an_interrupted_run_blames_no_peer(ndwire):
    def streams():
        found = [it for it in ndwire.json("stat")["processes"] if it["pid"] == bench.pid]
        return [stream for it in found for stream in it["streams"] or []]

    bench = ndwire.start("bench", "throughput", f"ipc://{uuid.uuid4()}", "--duration", "1h")
    ndwire.wait_until(lambda: any(it["messages"] > 9 for it in streams()))
    bench.terminate()
    assert ndwire.finish(bench, 130) == "error: interrupted\n"

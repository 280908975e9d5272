"""Arrays of the user's that share memory, as tied weights do."""

import ctypes

import ndwire as nd
import numpy as np
import pytest


def test_targets_that_overlap_are_all_written(ps):
    values = {"a": np.full(5, 1.0), "empty": np.ones(0), "b": np.full(5, 2.0), "c": np.full(2, 3.0)}
    w = ps.create("w", values)
    for fill in (w.pull, w.follow().recv(60).copy_to):
        memory = np.zeros(8)
        fill({"a": memory[:5], "empty": memory[3:3], "b": memory[:5], "c": memory[5:7]})
        assert memory.tolist() == [2, 2, 2, 2, 2, 3, 3, 0]


def test_a_message_is_not_copied_onto_itself(connect):
    pub, sub = connect("udp")
    pub.send(np.arange(4.0))
    message = sub.recv()
    writable = np.ctypeslib.as_array((ctypes.c_double * 4).from_address(message.array.ctypes.data))
    with pytest.raises(nd.InvalidError, match="the message itself"):
        message.copy_to(writable)

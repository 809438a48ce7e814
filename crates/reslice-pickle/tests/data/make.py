"""Writes one object with each pickle protocol, as CPython does it: `python make.py`."""

import argparse
import collections
import pickle
from pathlib import Path


def sample() -> dict[object, object]:
    shared = [1.5]
    ring: list[object] = []
    knot = (ring, "knot")
    ring.append(knot)
    args = argparse.Namespace(lr=0.25)
    args.me = args
    return {
        "integers": [0, 255, 256, 65536, -1, 2**31, -(2**63), 2**64 - 1, -(2**100)],
        "constants": (None, True, False, float("inf")),
        "text": "a\\u0041\n\u00e9\u6a21\U0001f600",
        "bytes": [b"", b"\x00\x80\xff", bytearray(b"ab")],
        "set": {7},
        "ordered": collections.OrderedDict(b=1, a=2),
        "counter": collections.Counter(x=3),
        "deque": collections.deque([4, 5]),
        "shared": [shared, shared],
        "knot": knot,
        "args": args,
        (1, 2): "tuple key",
    }


for protocol in range(6):
    Path(__file__).with_name(f"protocol{protocol}.pkl").write_bytes(pickle.dumps(sample(), protocol))

"""Times a layer's host work whenever its name comes on standard input. See test_host_time.py."""

import collections
import sys
import timeit

import recording_driver
import torch
from layer_calls import BUILDERS

import cdkernels

CALLS = 200

driver, calls = recording_driver.install(), {}
driver.launches = collections.deque(maxlen=0)  # a record would keep tensors alive
torch.set_num_threads(1)
with cdkernels.backend("triton"):
    for name in map(str.strip, sys.stdin):
        if name not in calls:
            calls[name] = BUILDERS[name]()
            calls[name]()

        print(timeit.timeit(calls[name], number=CALLS) / CALLS, flush=True)

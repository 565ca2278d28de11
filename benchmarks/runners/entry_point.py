"""The runners' command line: `python RUNNER.py FUNCTION GRID_AS_JSON`.

Each timed job has its own process, so that it inherits no allocator state or caches. Imports are
not timed. The last line of output is the result as JSON.
"""

import json
import resource
import sys

import pandas  # noqa: F401  (imported before any timer starts, like those below)
import sklearn.datasets  # noqa: F401
import timm  # noqa: F401
import torch


def run_function(functions):
    torch.manual_seed(0)
    result = functions[sys.argv[1]](json.loads(sys.argv[2]))
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(result))

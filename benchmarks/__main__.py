"""Time promptlab and its peers on every benchmark.

python -m benchmarks                                  # the CPU's three sizes
python -m benchmarks --sizes gpu --kinds ours         # then the peers, into the same --out
python -m benchmarks --sizes gpu --only 'udg/*' --list
"""

import sys

from benchmarks.harness import BENCHMARKS, run_benchmarks

if __name__ == "__main__":
    sys.exit(run_benchmarks(BENCHMARKS, __doc__))

"""Side-by-side timings: `python -m benchmarks [name ...]`."""

import os

# JAX starts libtpu whenever it is installed, and libtpu then asks the cloud's metadata server which machine it is on.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

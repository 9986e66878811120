"""Lets PyPI's torchvision import beside a CPU build of torch, in the tests and in every process that they start.

SGLang imports torchvision for image models, and calls none of it for text. The compiled ops of PyPI's build need CUDA's
libraries, and without them the import fails on two missing schemas. These are declared, with no kernel behind them.
"""

import sys


class _MissingSchemas:
    @staticmethod
    def find_spec(name, _path, _target=None):
        if name == "torchvision._meta_registrations" and not sys.modules["torchvision.extension"]._has_ops():
            for op in ("nms", "qnms"):
                sys.modules["torch"].library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")


sys.meta_path.insert(0, _MissingSchemas)

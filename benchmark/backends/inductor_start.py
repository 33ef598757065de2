"""Importing this does what Inductor would do once in each process, so that forked workers can inherit it."""

import torch.utils.cpp_extension  # noqa: F401

from benchmark.base.worker.torch_private import inductor_codecache, inductor_compile_fx, inductor_cpp  # noqa: F401

inductor_codecache.torch_key()  # a digest of all of torch's source

"""This workspace's wrapper of dist_py_test: the one place that names its remote workers."""

load("//tools:defs.bzl", _dist_py_test = "dist_py_test")

def worker_properties(needs):
    return {"pool": "gpu" if needs.gpus else "cpu"}

def dist_py_test(**kwargs):
    _dist_py_test(worker_properties = worker_properties, **kwargs)

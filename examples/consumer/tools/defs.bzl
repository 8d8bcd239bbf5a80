"""This workspace's dist_py_test: the one place that names its packages."""

load("@disttest//tools:defs.bzl", _dist_py_test = "dist_py_test")

def _resource_tags(needs):
    # Bazel fails a test whose resource is not declared, so .bazelrc declares `gpu`.
    return ["resources:gpu:%d" % needs.gpus] if needs.gpus else []

def dist_py_test(**kwargs):
    _dist_py_test(
        packages = [Label("//third_party:test_packages")],
        resource_tags = _resource_tags,
        **kwargs
    )

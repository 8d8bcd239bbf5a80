"""disttest's public Starlark. docs/bazel.md is its manual."""

load("//tools/private:dist_py_test.bzl", _dist_py_test = "dist_py_test")
load("//tools/private:workers.bzl", _worker_platforms = "worker_platforms")

dist_py_test = _dist_py_test
worker_platforms = _worker_platforms

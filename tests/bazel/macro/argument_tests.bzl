"""What dist_py_test says about wrong arguments."""

load("//tools/private:arguments.bzl", "argument_problem")
load("//tools/private:combinations.bzl", "all_combinations", "exclusion_problem", "size_problem")
load(":expect.bzl", "expect")

_WRONG = [
    ({"srcs": []}, 'srcs = ["my_test.py"]'),
    ({"srcs": "a_test.py"}, 'srcs = ["my_test.py"]'),
    ({"srcs": ["conftest.py"]}, "at least one test file"),
    ({"script": "train.py"}, "give srcs or script, not both"),
    ({"script": ["train.py"], "srcs": None}, 'script = "train.py"'),
    ({"script": "train.py", "script_args": "-x", "srcs": None}, "a list of strings"),
    ({"script_args": ["-x"]}, "script_args needs a script"),
    ({"backends": "gloo"}, 'backends = ["gloo", "nccl"]'),
    ({"backends": []}, 'backends = ["gloo", "nccl"]'),
    ({"backends": {"a": 1}}, "a list or dict of backends"),
    ({"backends": ["gloo", "gloo"]}, '"gloo" twice'),
    ({"backends": ["gloo,nccl"]}, "Give each its own entry"),
    ({"backends": ["cpu:gloo,cuda:nccl"]}, 'backends = {"mixed": '),
    ({"backends": {"a b": "gloo"}}, "letters, digits and underscores"),
    ({"backend": "gloo"}, 'write backends = ["gloo"]'),
    ({"world_sizes": 2}, "world_sizes = [2, 4]"),
    ({"world_sizes": []}, "world_sizes = [2, 4]"),
    ({"world_sizes": ["2"]}, "whole numbers"),
    ({"world_sizes": [0]}, "from 1 to"),
    ({"world_sizes": [100000]}, "from 1 to"),
    ({"world_sizes": [2, 2]}, "2 twice"),
    ({"world_size": 2}, "write world_sizes = [2]"),
    ({"nodes": 2}, "nodes = [1, 2]"),
    ({"nodes": [0]}, "nodes = [1, 2]"),
    ({"nodes": [2, 2]}, "nodes has 2 twice"),
    ({"args": ["--simulate-nodes=2"]}, "Write nodes = "),
    ({"args": ["--disttest-simulate-nodes", "2"]}, "Write nodes = "),
    ({"shard_count": 0}, "from 1 to 50"),
    ({"shard_count": {"gloo": 51}}, "from 1 to 50"),
    ({"shard_count": {"nccl": 2}}, "Use the names in backends: gloo"),
    ({"exclude": [("nccl", 3)]}, 'exclude = ["nccl_w3"]'),
    ({"share_gpu": "yes"}, "share_gpu = True"),
    ({"single_process": 1}, "single_process = True"),
    ({"preload": "numpy"}, "a list of module names"),
    ({"preload": ["//pkg:lib"]}, "a list of module names"),
    ({"case_timeout": "long"}, "case_timeout = 60"),
    ({"case_timeout": 0}, "above 0"),
    ({"args": "-x"}, 'args = ["-x"]'),
    ({"args": ["--world-size=4"]}, "Write world_sizes = "),
    ({"args": ["--backend", "nccl"]}, "Write backends = "),
    ({"tags": "manual"}, 'tags = ["manual"]'),
    ({"packages": "//third_party:all"}, 'packages = ["//third_party:test_packages"]'),
    ({"main": "a_test.py"}, "the launcher is the main program"),
]

_RIGHT = [
    {},
    {"args": ["--disttest-world-size=4"]},
    {"backends": ("gloo", "my_backend"), "world_sizes": (1, 32)},
    {"backends": {"mixed": "cpu:gloo,cuda:nccl"}, "shard_count": {"mixed": 50}},
    {"args": select({"//conditions:default": ["-x"]}), "env": {"A": "b"}},
]

def _problem(arguments):
    return argument_problem(**({"srcs": ["a_test.py"]} | arguments))

def _says(problem, words):
    return (words if words in (problem or "") else problem, words)

# buildifier: disable=unnamed-macro
def argument_tests():
    """Declares the tests."""
    expect("wrong_arguments_test", [_says(_problem(wrong), words) for wrong, words in _WRONG])
    expect("right_arguments_test", [(_problem(right), None) for right in _RIGHT])
    combinations = all_combinations(["gloo"], [2, 3], share_gpu = False)
    expect("sizes_test", [
        _says(size_problem(all_combinations(*arguments)), words)
        for arguments, words in [
            ((["gloo"], [3], False, [1, 2]), "3 cannot be split evenly among 2 nodes"),
            ((["nccl"], [3, 4], True, [2]), 'add "nccl_w3_n2", "nccl_w3_n2_1gpu" to exclude'),
            ((["gloo", "dry_run"], [257], False), 'more than 256 ranks. Lower it, or add "gloo_w257" to'),
        ]
    ] + [(size_problem(all_combinations(["DRY_RUN"], [16384], False, [2048])), None)])
    expect("exclusions_test", [
        _says(exclusion_problem(["gloo_w4"], combinations), "Choose from: gloo_w2, gloo_w3"),
        _says(exclusion_problem(["gloo_w2", "gloo_w3"], combinations), "leaves no target"),
        (exclusion_problem(["gloo_w2"], combinations), None),
    ])

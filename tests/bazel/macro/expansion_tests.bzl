"""What dist_py_test expands to."""

load("//tools:defs.bzl", "dist_py_test", "worker_platforms")
load(":expect.bzl", "attribute", "expect", "targets")

_PYTEST_ARGS = ["--rootdir=.", "--confcutdir=.", "$(rootpaths sample.py)"]
_LAUNCHER = "//tools/private:launcher_deps"
_END = ["--end-of-target-args"]

def _subject(name, srcs = ["sample.py"], tags = [], **kwargs):
    dist_py_test(name = name, srcs = srcs, tags = ["manual"] + tags, **kwargs)

def _tags(target):
    return sorted([tag for tag in attribute(target, "tags") if tag != "manual"])

def _matrix():
    _subject(
        "matrix",
        backends = ["gloo", "nccl"],
        world_sizes = [1, 2, 3],
        exclude = ["gloo_w1", "nccl_w1_1gpu", "nccl_w3"],
        shard_count = {"gloo": 3},
        share_gpu = True,
        tags = ["mine", "gloo"],
    )
    gloo = ["matrix_gloo_w2", "matrix_gloo_w3"]
    nccl = ["matrix_nccl_w1", "matrix_nccl_w2", "matrix_nccl_w2_1gpu", "matrix_nccl_w3_1gpu"]
    expect("names_test", [
        (targets("matrix", "py_test"), gloo + nccl),
        (targets("matrix", "test_suite"), ["matrix", "matrix_gloo", "matrix_nccl"]),
        (attribute("matrix", "tests"), [":" + name for name in gloo + nccl]),
        (attribute("matrix_gloo", "tests"), [":" + name for name in gloo]),
        (attribute("matrix_nccl", "tests"), [":" + name for name in nccl]),
    ])
    gpu = ["gloo", "gpu", "mine"]
    expect("tags_test", [
        (_tags("matrix_gloo_w2"), ["gloo", "mine", "world_size_2"]),
        (_tags("matrix_nccl_w1"), gpu + ["nccl", "requires-gpu-nvidia", "world_size_1"]),
        (_tags("matrix_nccl_w2"), gpu + ["multi_gpu", "nccl", "requires-gpu-nvidia", "world_size_2"]),
        (_tags("matrix_nccl_w2_1gpu"), gpu + ["nccl", "requires-gpu-nvidia", "world_size_2"]),
        (attribute("matrix", "tags"), ["manual"]),
    ])
    common = ["--target-world-sizes=1,2,3", "--target-nodes=1"] + _PYTEST_ARGS + _END
    nccl_w2 = ["--backend='nccl'", "--world-size=2"]
    expect("sharing_test", [
        (attribute("matrix_gloo_w3", "args"), ["--backend='gloo'", "--world-size=3"] + common),
        (attribute("matrix_nccl_w2", "args"), nccl_w2 + ["--no-share-gpu"] + common),
        (attribute("matrix_nccl_w2_1gpu", "args"), nccl_w2 + ["--share-gpu"] + common),
    ])
    expect("shards_by_backend_test", [
        (attribute("matrix_gloo_w2", "shard_count"), 3),
        (attribute("matrix_nccl_w2", "shard_count"), -1),
    ])

def _nodes():
    _subject(
        "split",
        backends = ["gloo", "nccl"],
        world_sizes = [3, 4],
        nodes = [1, 2],
        exclude = ["gloo_w3_n2", "nccl_w3", "nccl_w3_1gpu", "nccl_w3_n2", "nccl_w3_n2_1gpu"],
        share_gpu = True,
        worker_properties = lambda needs: {"nodes": str(needs.nodes)},
    )
    suffixes = ["gloo_w3", "gloo_w4", "gloo_w4_n2", "nccl_w4", "nccl_w4_1gpu", "nccl_w4_n2", "nccl_w4_n2_1gpu"]
    expect("nodes_test", [
        (targets("split", "py_test"), ["split_" + suffix for suffix in suffixes]),
        (attribute("split_gloo_w4", "args")[2], "--simulate-nodes=1"),
        (attribute("split_gloo_w4_n2", "args")[2], "--simulate-nodes=2"),
        (attribute("split_gloo_w3", "args")[4], "--target-nodes=1,2"),
        (_tags("split_gloo_w4_n2"), ["gloo", "nodes_2", "world_size_4"]),
        (attribute("split_gloo_w4_n2", "exec_properties"), {"test.nodes": "2"}),
    ])

def _simulated_backends():
    _subject(
        "simulated",
        backends = ["nccl_sim", "dry_run"],
        world_sizes = [2, 1024],
        exclude = ["nccl_sim_w1024"],
        share_gpu = True,
    )
    names = ["simulated_dry_run_w1024", "simulated_dry_run_w2", "simulated_nccl_sim_w2"]
    expect("simulated_backends_test", [
        (targets("simulated", "py_test"), names),
        (_tags("simulated_nccl_sim_w2"), ["nccl_sim", "world_size_2"]),
        (_tags("simulated_dry_run_w1024"), ["dry_run", "world_size_1024"]),
    ])

def _letter_case():
    _subject(
        "capitals",
        backends = ["NCCL"],
        world_sizes = [2, 3],
        exclude = ["nccl_w3"],
        shard_count = {"nccl": 2},
    )
    gpu_tags = ["NCCL", "gpu", "multi_gpu", "nccl", "requires-gpu-nvidia", "world_size_2"]
    expect("letter_case_test", [
        (targets("capitals", "py_test"), ["capitals_NCCL_w2"]),
        (_tags("capitals_NCCL_w2"), gpu_tags),
        (attribute("capitals_NCCL_w2", "args")[0], "--backend='nccl'"),
        (attribute("capitals_NCCL_w2", "shard_count"), 2),
    ])

def _defaults():
    _subject("defaults")
    expect("defaults_test", [
        (targets("defaults", "py_test"), ["defaults_gloo_w2"]),
        (attribute("defaults_gloo_w2", "exec_properties"), {}),
        (attribute("defaults_gloo_w2", "target_compatible_with"), []),
        (attribute("defaults_gloo_w2", "legacy_create_init"), 0),
    ])

def _nones():
    attributes = "args backends data deps env exclude exec_properties nodes preload share_gpu single_process"
    attributes += " legacy_create_init target_compatible_with world_sizes"
    dist_py_test(name = "nones", srcs = ["sample.py"], tags = ["manual"], **{key: None for key in attributes.split(" ")})
    expect("none_is_the_default_test", [
        (attribute("nones_gloo_w2", key), list(value) if type(value) == "tuple" else value)
        for key in ["args", "deps", "exec_properties", "legacy_create_init", "tags"]
        for value in [attribute("defaults_gloo_w2", key)]
    ])

def _packages():
    _subject("packaged", packages = ["//third_party:torch"], deps = ["//third_party:torch"])
    expect("packages_test", [
        (attribute("packaged_gloo_w2", "deps"), ["//third_party:torch", _LAUNCHER, ":packaged.packages"]),
        (attribute("packaged.packages", "deps"), ["//third_party:torch"]),
    ])

def _resources(needs):
    return ["cpu:%d" % needs.world_size] + (["resources:gpu:%d" % needs.gpus] if needs.gpus else [])

def _resource_tags():
    _subject("queued", backends = ["gloo", "nccl"], world_sizes = [4], share_gpu = True, resource_tags = _resources)
    _subject("own_cores", backends = ["nccl"], resource_tags = _resources, tags = ["resources:cpu:8"])
    expect("resource_tags_test", [
        ([tag for tag in _tags(target) if ":" in tag], tags)
        for target, tags in {
            "own_cores_nccl_w2": ["resources:cpu:8", "resources:gpu:2"],
            "queued_gloo_w4": ["cpu:4"],
            "queued_nccl_w4": ["cpu:4", "resources:gpu:4"],
            "queued_nccl_w4_1gpu": ["cpu:4", "resources:gpu:1"],
        }.items()
    ])

def _named_backends():
    _subject("named", backends = {"mixed": "cpu:gloo,cuda:nccl", "odd": "it's $5", "host": "cpu:gloo"})
    expect("named_backends_test", [
        (targets("named", "py_test"), ["named_host_w2", "named_mixed_w2", "named_odd_w2"]),
        (attribute("named_mixed_w2", "args")[0], "--backend='cpu:gloo,cuda:nccl'"),
        (attribute("named_odd_w2", "args")[0], "--backend='it'\\''s $$5'"),
        (_tags("named_mixed_w2"), ["gpu", "mixed", "multi_gpu", "requires-gpu-nvidia", "world_size_2"]),
        (_tags("named_host_w2"), ["host", "world_size_2"]),
    ])

def _options():
    passed_on = {
        "data": [":nested/sample.py"],
        "env": {"COLOUR": "blue"},
        "flaky": True,
        "shard_count": 2,
        "size": "large",
        "timeout": "short",
        "visibility": ["//tests:__subpackages__"],
    }
    _subject(
        "options",
        world_sizes = [2, 4],
        exclude = ["gloo_w4"],
        preload = ["a.b", "c"],
        single_process = True,
        case_timeout = 2.5,
        args = ["-x"],
        deps = ["//disttest"],
        **passed_on
    )
    expect("usual_attributes_test", [
        (attribute("options_gloo_w2", key), value)
        for key, value in passed_on.items()
    ] + [
        (attribute("options", "visibility"), passed_on["visibility"]),
        (attribute("options_gloo_w2", "deps"), ["//disttest:disttest", _LAUNCHER, "//tools/private:packages_by_flag"]),
    ])
    expect("launcher_options_test", [(
        attribute("options_gloo_w2", "args")[2:],
        ["--target-world-sizes=2", "--target-nodes=1", "--preload=a.b", "--preload=c", "--single-process"] +
        ["--case-timeout=2.5"] + _PYTEST_ARGS + ["-x"] + _END,
    )])

def _conftests():
    _subject("found", srcs = ["nested/sample.py"])
    _subject("listed", srcs = ["sample.py", ":conftest.py"])
    main = "//tools/private:launcher_main.py"
    expect("conftest_test", [
        (
            attribute("found_gloo_w2", "srcs"),
            [":nested/sample.py", ":conftest.py", ":nested/conftest.py", main],
        ),
        (attribute("listed_gloo_w2", "srcs"), [":sample.py", ":conftest.py", main]),
        (attribute("listed_gloo_w2", "args")[4:], _PYTEST_ARGS + _END),
    ])

def _site(needs):
    return {"gpus": str(needs.gpus), "job": "{} x{}".format(needs.backend, needs.world_size)}

def _workers():
    _subject(
        "routed",
        backends = ["gloo", "gloo_cuda"],
        world_sizes = [4],
        share_gpu = True,
        worker_properties = _site,
    )
    _subject("overridden", worker_properties = _site, exec_properties = {"test.job": "mine"})
    worker_platforms(name = "pools", worker_properties = _site)
    expect("worker_properties_test", [
        (attribute(target, "exec_properties"), properties)
        for target, properties in {
            "overridden_gloo_w2": {"test.gpus": "0", "test.job": "mine"},
            "pools_cpu": {"gpus": "0", "job": "None x1"},
            "pools_gpu": {"gpus": "1", "job": "None x1"},
            "routed_gloo_cuda_w4": {"test.gpus": "4", "test.job": "gloo_cuda x4"},
            "routed_gloo_cuda_w4_1gpu": {"test.gpus": "1", "test.job": "gloo_cuda x4"},
            "routed_gloo_w4": {"test.gpus": "0", "test.job": "gloo x4"},
        }.items()
    ])

# buildifier: disable=unnamed-macro
def expansion_tests():
    """Declares the tests, and the manual targets that they look at."""
    _matrix()
    _nodes()
    _simulated_backends()
    _defaults()
    _nones()
    _packages()
    _resource_tags()
    _letter_case()
    _named_backends()
    _options()
    _conftests()
    _workers()

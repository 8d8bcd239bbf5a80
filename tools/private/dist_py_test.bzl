"""The dist_py_test macro."""

load("@rules_python//python:defs.bzl", "py_test")
load(":arguments.bzl", "argument_problem", "is_conftest")
load(":combinations.bzl", "all_combinations", "exclusion_problem", "without")
load(":workers.bzl", "test_properties")

visibility("//tools/...")

_MAIN = Label(":launcher_main.py")

def _conftests(srcs):
    """Gives this package's conftest.py files that lie above a source and are not listed."""
    paths = [src.removeprefix(":") for src in srcs if type(src) == "string"]
    candidates = {"conftest.py": None}
    for path in paths:
        if not path.startswith(("/", "@")):
            folders = path.split("/")[:-1]
            for depth in range(len(folders)):
                candidates["/".join(folders[:depth + 1] + ["conftest.py"])] = None
    listed = [native.package_relative_label(src) for src in srcs]
    found = native.glob(candidates.keys(), allow_empty = True)
    return [path for path in found if native.package_relative_label(path) not in listed]

def _literal(text):
    """Guards text against the variable expansion and word splitting that Bazel gives `args`."""
    return "'{}'".format(text.replace("$", "$$").replace("'", "'\\''"))

def _combination_args(combination):
    args = [
        "--backend=" + _literal(combination.backend),
        "--world-size={}".format(combination.world_size),
    ]
    if combination.gpus:
        args.append("--share-gpu" if combination.shares_gpu else "--no-share-gpu")
    return args

def _combination_tags(combination):
    name = combination.backend_name
    tags = [name, name.lower(), "world_size_{}".format(combination.world_size)]
    if combination.gpus:
        tags += ["gpu", "requires-gpu-nvidia"]
    if combination.gpus > 1:
        tags.append("multi_gpu")
    return tags

def _shards(shard_count, combination):
    if type(shard_count) != "dict":
        return shard_count
    by_name = {name.lower(): count for name, count in shard_count.items()}
    return by_name.get(combination.backend_name.lower())

def _constraints(combination):
    if not combination.gpus:
        return []
    return select({
        Label(":gpu_enabled"): [],
        "//conditions:default": [Label(":needs_config_gpu")],
    })

def _unique(values):
    return {value: None for value in values}.keys()

def _merged(defaults, given):
    return defaults | given if defaults else given

def dist_py_test(
        *,
        name,
        srcs,
        backends = ["gloo"],
        world_sizes = [2],
        exclude = [],
        shard_count = None,
        share_gpu = False,
        preload = [],
        single_process = False,
        case_timeout = None,
        worker_properties = None,
        deps = [],
        args = [],
        tags = [],
        exec_properties = {},
        target_compatible_with = [],
        visibility = None,
        **kwargs):
    """Declares a py_test NAME_BACKEND_wN for each backend and world size.

    The test_suite NAME holds them all, and NAME_BACKEND those of one backend.

    Args:
      name: The suite's name.
      srcs: pytest or unittest files. The package's conftest.py is added.
      backends: A list of backends, or a dict from a name for the targets to a backend.
      world_sizes: The numbers of ranks.
      exclude: Suffixes of targets to leave out, such as "nccl_w3".
      shard_count: The shards of each target: a number, or a dict by backend name.
      share_gpu: Adds NAME_BACKEND_wN_1gpu for GPU backends, with all ranks on one device.
      preload: Modules to import once, before the ranks are forked.
      single_process: Runs each test once with no group, for files that start their own ranks.
      case_timeout: The seconds that one test may take.
      worker_properties: A function from a target's needs (a struct of backend, world_size and
        gpus) to the properties that choose its remote worker.
      deps: The code under test. The launcher, //disttest:testing and the packages are added.
      args: Further arguments for the launcher and pytest.
      tags: Added to the tags of each py_test.
      exec_properties: These override what worker_properties gives.
      target_compatible_with: Added to the constraints of each py_test.
      visibility: Of the tests and the suites.
      **kwargs: Passed to each py_test: data, env, size, timeout, flaky and so on.
    """
    problem = argument_problem(
        srcs = srcs,
        backends = backends,
        world_sizes = world_sizes,
        exclude = exclude,
        shard_count = shard_count,
        share_gpu = share_gpu,
        preload = preload,
        single_process = single_process,
        case_timeout = case_timeout,
        args = args,
        tags = tags,
        **kwargs
    )
    combinations = [] if problem else all_combinations(backends, world_sizes, share_gpu)
    problem = problem or exclusion_problem(exclude, combinations)
    if problem:
        fail("dist_py_test({}): {}".format(repr(name), problem))
    combinations = without(exclude, combinations)

    sizes = sorted(_unique([each.world_size for each in combinations]))
    common_args = ["--target-world-sizes=" + ",".join([str(size) for size in sizes])]
    common_args += ["--preload=" + module for module in preload]
    if single_process:
        common_args.append("--single-process")
    if case_timeout != None:
        common_args.append("--case-timeout={}".format(case_timeout))

    # Outside a sandbox, pytest would climb out of the runfiles and into the source tree.
    common_args += ["--rootdir=.", "--confcutdir=."]
    common_args += ["$(rootpaths {})".format(src) for src in srcs if not is_conftest(src)]

    all_srcs = list(srcs) + _conftests(srcs) + [_MAIN]
    kwargs.setdefault("legacy_create_init", 0)
    suites = {}
    for combination in combinations:
        target = "{}_{}".format(name, combination.suffix)
        py_test(
            name = target,
            srcs = all_srcs,
            main = _MAIN,
            deps = deps + [Label(":launcher_deps")],
            args = _combination_args(combination) + common_args + args,
            shard_count = _shards(shard_count, combination),
            tags = _unique(list(tags) + _combination_tags(combination)),
            exec_properties = _merged(
                test_properties(name, worker_properties, combination),
                exec_properties,
            ),
            target_compatible_with = target_compatible_with + _constraints(combination),
            visibility = visibility,
            **kwargs
        )
        for suite in [name, "{}_{}".format(name, combination.backend_name)]:
            suites.setdefault(suite, []).append(":" + target)

    for suite, tests in suites.items():
        native.test_suite(
            name = suite,
            tests = tests,
            # Any other tag on a test_suite would filter its tests.
            tags = ["manual"] if "manual" in tags else [],
            visibility = visibility,
        )

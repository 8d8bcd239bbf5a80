"""The dist_py_test macro."""

load("@rules_python//python:defs.bzl", "py_library", "py_test")
load(":arguments.bzl", "argument_problem", "is_conftest")
load(":combinations.bzl", "all_combinations", "exclusion_problem", "size_problem", "without")
load(":needs.bzl", "not_overridden", "resource_tags_of")
load(":workers.bzl", "test_properties")

visibility("//tools/...")

_MAIN = Label(":launcher_main.py")

# By this the main program tells the arguments before it from those of --test_arg.
_END_OF_ARGS = "--end-of-target-args"

# It moves what comes before this to the end, since options cannot follow a script.
_END_OF_SCRIPT = "--end-of-script-args"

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

def _script_argument(text):
    return _literal(text).replace("$$(rootpath ", "$(rootpath ")

def _combination_args(combination, states_nodes):
    args = [
        "--backend=" + _literal(combination.backend),
        "--world-size={}".format(combination.world_size),
    ]
    if states_nodes:
        args.append("--simulate-nodes={}".format(combination.nodes))
    if combination.gpus:
        args.append("--share-gpu" if combination.shares_gpu else "--no-share-gpu")
    return args

def _combination_tags(combination):
    name = combination.backend_name
    tags = [name, name.lower(), "world_size_{}".format(combination.world_size)]
    if combination.nodes > 1:
        tags.append("nodes_{}".format(combination.nodes))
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

def _comma_list(numbers):
    return ",".join([str(number) for number in sorted(_unique(numbers))])

def _or(value, default):
    """Bazel's rules take None for an attribute's default, and wrappers pass it on so."""
    return default if value == None else value

def _merged(defaults, given):
    return defaults | given if defaults else given

def dist_py_test(
        *,
        name,
        srcs = None,
        script = None,
        script_args = [],
        backends = ["gloo"],
        world_sizes = [2],
        nodes = [1],
        exclude = [],
        shard_count = None,
        share_gpu = False,
        preload = [],
        single_process = False,
        case_timeout = None,
        packages = None,
        resource_tags = None,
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
      script: In place of srcs, a script that runs as `__main__` on each rank, as under torchrun.
      script_args: Its arguments. `{tmp_path}` and `$(rootpath LABEL)` are expanded, and no more.
      backends: A list of backends, or a dict from a name for the targets to a backend.
      world_sizes: The numbers of ranks.
      nodes: The numbers of simulated nodes. A target with several is NAME_BACKEND_wN_nM.
      exclude: Suffixes of targets to leave out, such as "nccl_w3".
      shard_count: The shards of each target: a number, or a dict by backend name.
      share_gpu: Adds NAME_BACKEND_wN_1gpu for GPU backends, with all ranks on one device.
      preload: Modules to import once, before the ranks are forked.
      single_process: Runs each test once with no group, for files that start their own ranks.
      case_timeout: The seconds that one test may take.
      packages: Libraries that hold torch, pytest, absl-py, numpy, expecttest and psutil. The default is
        what the flag //third_party:packages names, which `bazel query` cannot see.
      resource_tags: A function from a target's needs to tags such as "cpu:4" and
        "resources:gpu:2". A tag in `tags` for the same resource wins.
      worker_properties: A function from a target's needs (a struct of backend, world_size, nodes
        and gpus) to the properties that choose its remote worker.
      deps: The code under test. The launcher, //disttest:testing and the packages are added.
      args: Further arguments for the launcher and pytest.
      tags: Added to the tags of each py_test.
      exec_properties: These override what worker_properties gives.
      target_compatible_with: Added to the constraints of each py_test.
      visibility: Of the tests and the suites.
      **kwargs: Passed to each py_test: data, env, size, timeout, flaky and so on.
    """
    backends = _or(backends, ["gloo"])
    world_sizes = _or(world_sizes, [2])
    nodes = _or(nodes, [1])
    exclude = _or(exclude, [])
    share_gpu = _or(share_gpu, False)
    preload = _or(preload, [])
    single_process = _or(single_process, False)
    script_args = _or(script_args, [])
    args = _or(args, [])
    tags = _or(tags, [])
    problem = argument_problem(
        srcs = srcs,
        script = script,
        script_args = script_args,
        backends = backends,
        world_sizes = world_sizes,
        nodes = nodes,
        exclude = exclude,
        shard_count = shard_count,
        share_gpu = share_gpu,
        preload = preload,
        single_process = single_process,
        case_timeout = case_timeout,
        args = args,
        tags = tags,
        packages = packages,
        **kwargs
    )
    combinations = [] if problem else all_combinations(backends, world_sizes, share_gpu, nodes)
    problem = problem or exclusion_problem(exclude, combinations)
    problem = problem or size_problem(without(exclude, combinations))
    if problem:
        fail("dist_py_test({}): {}".format(repr(name), problem))
    combinations = without(exclude, combinations)

    common_args = [
        "--target-world-sizes=" + _comma_list([each.world_size for each in combinations]),
        "--target-nodes=" + _comma_list([each.nodes for each in combinations]),
    ]
    common_args += ["--preload=" + module for module in preload]
    if single_process:
        common_args.append("--single-process")
    if case_timeout != None:
        common_args.append("--case-timeout={}".format(case_timeout))

    program = []
    if script:
        program = ["run", "$(rootpath {})".format(script), "--"]
        program += [_script_argument(each) for each in script_args] + [_END_OF_SCRIPT]
        all_srcs = [script, _MAIN]
    else:
        # Outside a sandbox, pytest would climb out of the runfiles and into the source tree.
        common_args += ["--rootdir=.", "--confcutdir=."]
        common_args += ["$(rootpaths {})".format(src) for src in srcs if not is_conftest(src)]
        all_srcs = list(srcs) + _conftests(srcs) + [_MAIN]
    all_deps = _or(deps, []) + [Label(":launcher_deps")]
    if packages == None:
        all_deps = all_deps + [Label(":packages_by_flag")]
    else:
        # Not straight into deps, where Bazel would refuse a label that the user has listed too.
        py_library(
            name = name + ".packages",
            testonly = True,
            tags = ["manual"],
            visibility = ["//visibility:private"],
            deps = packages,
        )
        all_deps = all_deps + [":{}.packages".format(name)]
    kwargs["legacy_create_init"] = _or(kwargs.get("legacy_create_init"), 0)
    suites = {}
    for combination in combinations:
        target = "{}_{}".format(name, combination.suffix)
        resources = not_overridden(resource_tags_of(name, resource_tags, combination), tags)
        py_test(
            name = target,
            srcs = all_srcs,
            main = _MAIN,
            deps = all_deps,
            args = program + _combination_args(combination, list(nodes) != [1]) + common_args + args + [_END_OF_ARGS],
            shard_count = _shards(shard_count, combination),
            tags = _unique(list(tags) + _combination_tags(combination) + resources),
            exec_properties = _merged(
                test_properties(name, worker_properties, combination),
                _or(exec_properties, {}),
            ),
            target_compatible_with = _or(target_compatible_with, []) + _constraints(combination),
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

"""Checks of dist_py_test's arguments. Each gives a sentence that says what to write, or None."""

load(":combinations.bzl", "MAX_DRY_RUN_WORLD_SIZE")

visibility([
    "//tests/bazel/...",
    "//tools/...",
])

# Bazel's own limit.
_MAX_SHARDS = 50

_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

_REFUSED = {
    "backend": 'write backends = ["gloo"], a list',
    "main": "the launcher is the main program, so remove it and list the test files in srcs, or give script",
    "simulate_nodes": "write nodes = [2], a list",
    "timeouts": "write timeout for the target, or case_timeout for each test",
    "world_size": "write world_sizes = [2], a list",
}

# Each target sets these options itself, from the attribute.
_ATTRIBUTE_BY_OPTION = {
    "--backend": "backends",
    "--disttest-simulate-nodes": "nodes",
    "--simulate-nodes": "nodes",
    "--world-size": "world_sizes",
}

def _is_list_of(value, *types):
    return type(value) in ("list", "tuple") and all([type(item) in types for item in value])

def _is_name(value):
    return type(value) == "string" and value != "" and value.strip(_NAME_CHARACTERS) == ""

def _is_count(value, limit):
    return type(value) == "int" and value >= 1 and value <= limit

def _repeated(values):
    return [value for index, value in enumerate(values) if value in values[:index]]

def _expected(attribute, what, example, value):
    return "{} must be {}, not {}. Write, for example, {} = {}.".format(
        attribute,
        what,
        repr(value),
        attribute,
        example,
    )

def is_conftest(source):
    return str(source).replace(":", "/").split("/")[-1] == "conftest.py"

def _script(script, script_args, srcs):
    if script == None:
        return "script_args needs a script. For tests, write args." if script_args else _srcs(srcs)
    if type(script) not in ("string", "Label") or not str(script).endswith(".py"):
        return _expected("script", "one Python file", '"train.py"', script)
    if srcs:
        return "give srcs or script, not both. Put the script's other files in a py_library in deps."
    return _strings("script_args", script_args, '["--steps=3"]')

def _srcs(srcs):
    if not _is_list_of(srcs, "string", "Label") or all([is_conftest(src) for src in srcs]):
        return _expected("srcs", "a list with at least one test file", '["my_test.py"]', srcs)
    return None

def _backends(backends):
    named = '{"mixed": "cpu:gloo,cuda:nccl"}'
    if type(backends) == "dict":
        names, values = backends.keys(), backends.values()
    else:
        names, values = backends, backends
    if not values or not _is_list_of(values, "string") or "" in values:
        return _expected("backends", "a list or dict of backends", '["gloo", "nccl"]', backends)
    for name, value in zip(names, values):
        if "," in value and ":" not in value:
            return "{} is several backends. Give each its own entry in backends.".format(repr(value))
        if not _is_name(name):
            return ("{} cannot be part of a target's name. Name the backend with letters, digits " +
                    "and underscores in a dict: backends = {}.").format(repr(name), named)
    if _repeated(names):
        return "backends has {} twice. Remove one.".format(repr(_repeated(names)[0]))
    return None

def _counts(attribute, counts, example):
    limit = MAX_DRY_RUN_WORLD_SIZE
    if not counts or not _is_list_of(counts, "int") or not all([_is_count(n, limit) for n in counts]):
        return _expected(attribute, "a list of whole numbers from 1 to {}".format(limit), example, counts)
    if _repeated(counts):
        return "{} has {} twice. Remove one.".format(attribute, _repeated(counts)[0])
    return None

def _shard_count(shard_count, backends):
    by_backend = shard_count if type(shard_count) == "dict" else {}
    for name in by_backend:
        if type(name) != "string" or name.lower() not in [each.lower() for each in backends]:
            return "shard_count names the backend {}. Use the names in backends: {}.".format(
                repr(name),
                ", ".join(list(backends)),
            )
    counts = by_backend.values() if type(shard_count) == "dict" else [shard_count]
    if shard_count != None and not all([_is_count(count, _MAX_SHARDS) for count in counts]):
        what = "a number from 1 to {}, or a dict of such numbers by backend".format(_MAX_SHARDS)
        return _expected("shard_count", what, '{"gloo": 2}', shard_count)
    return None

def _preload(preload):
    if not _is_list_of(preload, "string") or not all([
        _is_name(part)
        for module in preload
        for part in module.split(".")
    ]):
        return _expected("preload", "a list of module names", '["my_package.model"]', preload)
    return None

def _case_timeout(seconds):
    if seconds != None and (type(seconds) not in ("int", "float") or seconds <= 0):
        return _expected("case_timeout", "a number of seconds above 0", "60", seconds)
    return None

def _switch(attribute, value):
    return None if type(value) == "bool" else _expected(attribute, "True or False", "True", value)

def _strings(attribute, value, example):
    if not _is_list_of(value, "string"):
        return _expected(attribute, "a list of strings", example, value)
    return None

def _args(args):
    if type(args) == "select":
        return None
    problem = _strings("args", args, '["-x"]')
    for arg in [] if problem else args:
        option = arg.replace("=", " ").split(" ")[0]
        attribute = _ATTRIBUTE_BY_OPTION.get(option)
        if attribute:
            return "args has {}, which each target sets itself. Write {} = [...].".format(option, attribute)
    return problem

def _packages(packages):
    if packages != None and type(packages) != "select" and not _is_list_of(packages, "string", "Label"):
        return _expected("packages", "a list of labels", '["//third_party:test_packages"]', packages)
    return None

def _other_attributes(attributes):
    for name, remedy in _REFUSED.items():
        if name in attributes:
            return "there is no attribute {}: {}.".format(name, remedy)
    return None

def argument_problem(
        *,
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
        args = [],
        tags = [],
        packages = None,
        **attributes):
    """Gives the first thing that is wrong with the arguments, or None."""
    return (
        _other_attributes(attributes) or
        _script(script, script_args, srcs) or
        _backends(backends) or
        _counts("world_sizes", world_sizes, "[2, 4]") or
        _counts("nodes", nodes, "[1, 2]") or
        _strings("exclude", exclude, '["nccl_w3"]') or
        _shard_count(shard_count, backends) or
        _switch("share_gpu", share_gpu) or
        _preload(preload) or
        _switch("single_process", single_process) or
        _case_timeout(case_timeout) or
        _args(args) or
        _strings("tags", tags, '["manual"]') or
        _packages(packages)
    )

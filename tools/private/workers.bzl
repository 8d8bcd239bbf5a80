"""What a target needs of a remote worker, in the words of the site's server."""

load(":needs.bzl", "needs_of")

visibility("//tools/...")

def _properties(macro, name, worker_properties, needs):
    if type(worker_properties) != "function":
        fail(("{}({}): worker_properties must be a function from a target's needs to a dict, " +
              "not {}. Write fixed properties in exec_properties.").format(
            macro,
            repr(name),
            repr(worker_properties),
        ))
    properties = worker_properties(needs)
    if type(properties) != "dict" or [v for v in properties.values() if type(v) != "string"]:
        fail(("{}({}): worker_properties gave {}. It must return a dict of strings, such as " +
              '{{"gpus": str(needs.gpus)}}.').format(macro, repr(name), repr(properties)))
    return properties

def test_properties(name, worker_properties, combination):
    """Gives exec properties for the test action alone, so that no build action asks for a GPU.

    Args:
      name: The suite's name, for messages.
      worker_properties: The site's function, or None.
      combination: The target's entry in all_combinations.

    Returns:
      A dict for exec_properties.
    """
    if worker_properties == None:
        return {}
    properties = _properties("dist_py_test", name, worker_properties, needs_of(combination))
    return {"test." + key.removeprefix("test."): value for key, value in properties.items()}

def worker_platforms(*, name, worker_properties, constraint_values = None, visibility = None):
    """Declares the execution platforms NAME_cpu and NAME_gpu. Register them in that order.

    Args:
      name: The prefix of the two platforms.
      worker_properties: The function that the site gives to dist_py_test. It is asked about one
        process with no backend, once with no GPU and once with one.
      constraint_values: What the workers are. The default is Linux on x86-64.
      visibility: The usual meaning.
    """
    if constraint_values == None:
        constraint_values = [Label("@platforms//os:linux"), Label("@platforms//cpu:x86_64")]
    for suffix, gpus in [("cpu", 0), ("gpu", 1)]:
        native.platform(
            name = "{}_{}".format(name, suffix),
            constraint_values = constraint_values + [Label("//tools:gpu_worker")] * gpus,
            exec_properties = _properties(
                "worker_platforms",
                name,
                worker_properties,
                struct(backend = None, gpus = gpus, nodes = 1, world_size = 1),
            ),
            visibility = visibility,
        )

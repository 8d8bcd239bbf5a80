"""What a target needs of the machine that runs it, as a site's functions are told it."""

visibility("//tools/...")

def needs_of(combination):
    """Gives the struct that `worker_properties` and `resource_tags` receive."""
    return struct(
        backend = combination.backend,
        gpus = combination.gpus,
        nodes = combination.nodes,
        world_size = combination.world_size,
    )

def resource_tags_of(name, resource_tags, combination):
    """Gives the tags by which Bazel reserves cores and devices for one target.

    Args:
      name: The suite's name, for messages.
      resource_tags: The site's function, or None.
      combination: The target's entry in all_combinations.

    Returns:
      A list of tags.
    """
    if resource_tags == None:
        return []
    if type(resource_tags) != "function":
        fail(("dist_py_test({}): resource_tags must be a function from a target's needs to a " +
              "list, not {}. Write fixed tags in tags.").format(repr(name), repr(resource_tags)))
    tags = resource_tags(needs_of(combination))
    if type(tags) != "list" or [tag for tag in tags if type(tag) != "string"]:
        fail(("dist_py_test({}): resource_tags gave {}. It must return a list of strings, such " +
              'as ["cpu:%d" % needs.world_size].').format(repr(name), repr(tags)))
    return tags

def _resource(tag):
    """`cpu:4` and `resources:cpu:4` both give "cpu". Other tags give None."""
    parts = tag.removeprefix("resources:").split(":")
    return parts[0] if len(parts) == 2 and (parts[0] == "cpu" or tag.startswith("resources:")) else None

def not_overridden(site_tags, own_tags):
    """Gives the site's tags for resources that the target is silent on: Bazel refuses two."""
    stated = [_resource(tag) for tag in own_tags if _resource(tag)]
    return [tag for tag in site_tags if _resource(tag) not in stated]

"""The combinations of backend, world size and GPU sharing that a suite runs on."""

visibility([
    "//tests/bazel/...",
    "//tools/...",
])

def _uses_gpu(backend):
    return backend in ("gloo_cuda", "nccl") or "cuda:" in backend

def _combination(name, backend, world_size, shares_gpu):
    # torch reads a backend in any letter case. Only the targets' names keep what was written.
    backend = backend.lower()
    return struct(
        suffix = "{}_w{}{}".format(name, world_size, "_1gpu" if shares_gpu else ""),
        backend_name = name,
        backend = backend,
        world_size = world_size,
        shares_gpu = shares_gpu,
        gpus = 0 if not _uses_gpu(backend) else 1 if shares_gpu else world_size,
    )

def all_combinations(backends, world_sizes, share_gpu):
    """Gives a struct for each target, before any is left out.

    Args:
      backends: A list of backends, or a dict of them by name.
      world_sizes: A list of world sizes.
      share_gpu: Whether to add the one-GPU combinations.

    Returns:
      A list of structs with suffix, backend_name, backend, world_size, shares_gpu and gpus.
    """
    by_name = backends if type(backends) == "dict" else {name: name for name in backends}
    combinations = []
    for name, backend in by_name.items():
        for world_size in world_sizes:
            combinations.append(_combination(name, backend, world_size, shares_gpu = False))
            if share_gpu and _uses_gpu(backend.lower()):
                combinations.append(_combination(name, backend, world_size, shares_gpu = True))
    return combinations

def without(exclude, combinations):
    """Gives the combinations whose suffixes, in any letter case, are not in exclude."""
    excluded = [suffix.lower() for suffix in exclude]
    return [each for each in combinations if each.suffix.lower() not in excluded]

def exclusion_problem(exclude, combinations):
    """Gives what is wrong with leaving those suffixes out, or None.

    Args:
      exclude: The suffixes to leave out.
      combinations: The result of all_combinations.

    Returns:
      A sentence that says what to write, or None.
    """
    suffixes = [combination.suffix for combination in combinations]
    for suffix in exclude:
        if suffix.lower() not in [each.lower() for each in suffixes]:
            return "exclude has {}, which is no target's suffix. Choose from: {}.".format(
                repr(suffix),
                ", ".join(suffixes),
            )
    if not without(exclude, combinations):
        return "exclude leaves no target. Keep one, or remove the rule."
    return None

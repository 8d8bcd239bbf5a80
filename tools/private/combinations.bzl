"""The combinations of backend, world size, nodes and GPU sharing that a suite runs on."""

visibility([
    "//tests/bazel/...",
    "//tools/...",
])

MAX_WORLD_SIZE = 256

# Its ranks run one after another, so they need not fit on the machine together.
MAX_DRY_RUN_WORLD_SIZE = 16384

def _uses_gpu(backend):
    return backend in ("gloo_cuda", "nccl", "nccl2", "nccl-lazy", "nccl-legacy") or "cuda:" in backend

def _combination(name, backend, world_size, nodes, shares_gpu):
    # torch reads a backend in any letter case. Only the targets' names keep what was written.
    backend = backend.lower()
    return struct(
        suffix = "{}_w{}{}{}".format(
            name,
            world_size,
            "_n{}".format(nodes) if nodes > 1 else "",
            "_1gpu" if shares_gpu else "",
        ),
        backend_name = name,
        backend = backend,
        world_size = world_size,
        nodes = nodes,
        shares_gpu = shares_gpu,
        gpus = 0 if not _uses_gpu(backend) else 1 if shares_gpu else world_size,
    )

def all_combinations(backends, world_sizes, share_gpu, nodes = [1]):
    """Gives a struct for each target, before any is left out.

    Args:
      backends: A list of backends, or a dict of them by name.
      world_sizes: A list of world sizes.
      share_gpu: Whether to add the one-GPU combinations.
      nodes: A list of numbers of nodes.

    Returns:
      A list of structs with suffix, backend_name, backend, world_size, nodes, shares_gpu
      and gpus.
    """
    by_name = backends if type(backends) == "dict" else {name: name for name in backends}
    return [
        _combination(name, backend, world_size, node_count, shares_gpu)
        for name, backend in by_name.items()
        for world_size in world_sizes
        for node_count in nodes
        for shares_gpu in ([False, True] if share_gpu and _uses_gpu(backend.lower()) else [False])
    ]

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

def _add_to_exclude(combinations):
    return "add {} to exclude".format(", ".join([repr(each.suffix) for each in combinations]))

def size_problem(combinations):
    """Gives why one of the combinations cannot run, or None.

    Args:
      combinations: Those that exclude has left.

    Returns:
      A sentence that says what to write, or None.
    """
    large = [c for c in combinations if c.world_size > MAX_WORLD_SIZE and c.backend != "dry_run"]
    if large:
        return ("world size {} is too large for {}: only dry_run takes more than {} ranks. " +
                "Lower it, or {}.").format(
            large[0].world_size,
            large[0].backend,
            MAX_WORLD_SIZE,
            _add_to_exclude(large),
        )
    uneven = [each for each in combinations if each.world_size % each.nodes]
    if uneven:
        return ("world size {} cannot be split evenly among {} nodes. " +
                "Change world_sizes or nodes, or {}.").format(
            uneven[0].world_size,
            uneven[0].nodes,
            _add_to_exclude(uneven),
        )
    return None

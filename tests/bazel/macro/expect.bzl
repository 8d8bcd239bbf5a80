"""Analysis tests of values that are known once a package is loaded."""

def _expect_test_impl(ctx):
    return [AnalysisTestResultInfo(success = not ctx.attr.failure, message = ctx.attr.failure)]

_expect_test = rule(
    implementation = _expect_test_impl,
    attrs = {"failure": attr.string()},
    analysis_test = True,
)

def _plain(value):
    return list(value) if type(value) == "tuple" else value

def expect(name, checks):
    """Declares a test of (actual, expected) pairs."""
    _expect_test(
        name = name,
        size = "small",
        failure = "\n".join([
            "expected {}\n but got {}".format(repr(expected), repr(actual))
            for actual, expected in checks
            if _plain(actual) != expected
        ]),
    )

def attribute(target, key):
    """Gives an attribute of a target that this package has declared, or None."""
    return native.existing_rule(target).get(key)

def targets(prefix, kind):
    """Gives the sorted names of this package's targets of one kind."""
    rules = native.existing_rules()
    return sorted([name for name in rules if name.startswith(prefix) and rules[name]["kind"] == kind])

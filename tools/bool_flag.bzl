"""A command-line switch."""

visibility("//...")

def _bool_flag_impl(_ctx):
    return []

# skylib has this rule, but WORKSPACE consumers would then have to declare skylib.
bool_flag = rule(implementation = _bool_flag_impl, build_setting = config.bool(flag = True))

from absl import flags

LABEL = flags.DEFINE_string("label", "", "Set by the target.")
MODE = flags.DEFINE_string("mode", "", "Set by --test_arg.")


def test_fails_in_one_mode(world):
    assert (LABEL.value, MODE.value) != ("own", "it's bad")


def test_passes(world):
    assert LABEL.value == "own"

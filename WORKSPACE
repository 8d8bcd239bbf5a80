workspace(name = "disttest")

# Bazel reads this file only when disttest is the root, so nothing here reaches a consumer.
load("//third_party:workspace.bzl", "locked_python", "offline_stand_ins")

offline_stand_ins()

locked_python()

bcr_test_module:
  module_path: examples/bzlmod
  matrix:
    platform: [ubuntu2204]
    bazel: [9.x]
  tasks:
    run_tests:
      name: Run the example's tests
      platform: ${{ platform }}
      bazel: ${{ bazel }}
      test_targets: ["//..."]

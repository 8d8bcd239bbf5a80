"""Locks and the rule that installs them, with tiny packages on indexes of the check's own."""

import functools
import hashlib
import http.server
import os
import re
import subprocess
import sys
import threading
import zipfile

import pytest

from tests.bazel.checks.nested_bazel import (
    PATIENCE,
    ROOT,
    bazel_in,
    locked_repositories,
    offline_flags,
)

WORKSPACE = f"""
local_repository(name = "disttest", path = "{ROOT}")
local_repository(name = "locked_python", path = "PYTHON")
load("@disttest//third_party/private:pip_packages.bzl", "pip_packages")
pip_packages(
    name = "packages",
    cpu_lock = "//:cpu.txt",
    cpu_lock_platforms = ["PLATFORM"],
    fallback_lock = "//:fallback.txt",
    locks = ["//:common.txt"],
)
"""
PLATFORM = f"cp{sys.version_info.major}{sys.version_info.minor}-{os.uname().machine}"
LOCKS = {"cpu.txt": "demo==1.0+cpu", "fallback.txt": "demo===1.0", "common.txt": "helper==1.0"}
NOTICE = "so the default build (3 GB) is used"


def make_wheel(folder, name, version, tag="py3-none-any", text=""):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": text,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in files.items():
            wheel.writestr(zipfile.ZipInfo(member), content)
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexes")
    make_wheel(folder / "default" / "demo", "demo", "1.0")
    make_wheel(folder / "default" / "helper", "helper", "1.0")
    make_wheel(folder / "cpu" / "demo", "demo", "1.0+cpu")
    make_wheel(folder / "tampered" / "demo", "demo", "1.0+cpu", text="changed = True")
    return folder


@pytest.fixture(scope="module")
def url(served):
    """A folder's listing is a valid index."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def variables(url, tmp_path_factory):
    """pip's sources are those of one file, which no other setting overrides or adds to."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", str(tmp_path_factory.mktemp("pip") / "pip.conf"))
        patch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
        patch.setenv("PIP_NO_CACHE_DIR", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("DISTTEST_TORCH_CPU_INDEX", f"{url}/missing")
        yield patch


@pytest.fixture(scope="module")
def configure(url, variables):
    def write(extra_index="", links=""):
        extra = extra_index and f"{url}/{extra_index}"
        settings = f"index-url = {url}/default\nextra-index-url = {extra}\nfind-links = {links}\n"
        with open(os.environ["PIP_CONFIG_FILE"], "w") as file:
            file.writelines(f"[{name}]\n{settings}" for name in ("global", "install", "index"))

    return write


def update_locks(*paths):
    command = [ROOT / "third_party" / "update-locks", *paths]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def bazel(python_repository, configure, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("locks")
    workspace = scratch / "workspace"
    workspace.mkdir()
    for name, text in {"BUILD": "", **LOCKS}.items():
        (workspace / name).write_text(text)
    configure(extra_index="cpu")
    done = update_locks(*(workspace / name for name in LOCKS))
    assert done.returncode == 0, done.stderr
    with bazel_in(workspace, scratch, offline_flags()) as bazel:
        yield bazel


@pytest.fixture(scope="module")
def python_repository():
    (path,) = [path for path in locked_repositories() if path.name == "locked_python"]
    return path


@pytest.fixture
def install(bazel, python_repository, configure, request):
    """Gives Bazel's output and the version of `demo`. Each check starts with nothing fetched."""
    configure()

    def run(cpu_index=None, platform=PLATFORM):
        text = WORKSPACE.replace("PYTHON", str(python_repository)).replace("PLATFORM", platform)
        text = text.replace('["', f'["{request.node.name}", "', 1)
        (bazel.workspace / "WORKSPACE").write_text(text)
        index = [] if cpu_index is None else [f"--repo_env=DISTTEST_TORCH_CPU_INDEX={cpu_index}"]
        output = bazel("query", *index, "@packages//:packages").output
        found = bazel.scratch.glob("base/external/packages/site-packages/demo-*.dist-info")
        return output, [path.stem.removeprefix("demo-") for path in found]

    return run


def test_the_user_s_own_source_comes_before_pytorch_s_index(install, configure, url):
    configure(extra_index="cpu")
    assert install(f"{url}/tampered")[1] == ["1.0+cpu"]


def test_pytorch_s_index_comes_before_the_large_build(install, url):
    output, versions = install(f"{url}/cpu")
    assert versions == ["1.0+cpu"] and NOTICE not in output


def test_a_wrong_hash_is_an_error_and_no_reason_to_take_the_large_build(install, url):
    output, versions = install(f"{url}/tampered")
    assert versions == [] and "DO NOT MATCH THE HASHES" in output and NOTICE not in output


def test_a_platform_whose_hash_is_unknown_is_told_so(install, url):
    output, versions = install(f"{url}/cpu", platform="another")
    assert versions == ["1.0+cpu"] and "so it is not verified" in output


@pytest.mark.parametrize("source", ["file", "variable", "folder", "index"])
def test_the_large_build_is_replaced_once_there_is_a_better_source(
    install, configure, url, source, tmp_path, monkeypatch
):
    configure(links=tmp_path)
    output, versions = install("")
    assert versions == ["1.0"] and NOTICE in output
    assert NOTICE not in install("")[0], "with nothing changed, nothing is fetched again"
    if source == "file":
        configure(extra_index="cpu", links=tmp_path)
    elif source == "variable":
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{url}/cpu")
    elif source == "folder":
        make_wheel(tmp_path, "demo", "1.0+cpu")
    assert install(f"{url}/cpu" if source == "index" else "")[1] == ["1.0+cpu"]


def test_an_update_hashes_the_wheels_of_every_supported_platform(served, configure, tmp_path):
    configure()
    wheel = functools.partial(make_wheel, served / "default" / "native", "native")
    tags = ["cp311-cp311-manylinux_2_28_x86_64", "cp313-cp313-manylinux2014_aarch64"]
    hashes = sorted(wheel("2.0", tag) for tag in tags)
    wheel("2.0", "cp310-cp310-manylinux_2_28_x86_64")
    wheel("2.0", "cp311-cp311-win_amd64")
    wheel("2.1", tags[0])
    lock = tmp_path / "lock.txt"
    lock.write_text("# Why.\nnative==2.0 \\\n    --hash=sha256:stale\n")
    assert update_locks(lock).returncode == 0
    lines = ["# Why.\nnative==2.0", *(f"    --hash=sha256:{each}" for each in hashes)]
    assert lock.read_text() == " \\\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("line", "words"), [("demo>=1", "write NAME==VERSION"), ("demo==1.0+cpu", "CPU index")]
)
def test_an_update_that_cannot_be_made_leaves_the_lock_alone(configure, tmp_path, line, words):
    configure()
    (tmp_path / "lock.txt").write_text(line)
    done = update_locks(tmp_path / "lock.txt")
    assert done.returncode == 1 and words in done.stderr
    assert (tmp_path / "lock.txt").read_text() == line


@pytest.mark.parametrize(
    "lock",
    [*ROOT.glob("third_party/locks/*.txt"), *ROOT.glob("examples/*/third_party/*_lock.txt")],
    ids=lambda path: path.name,
)
def test_each_line_of_a_lock_is_a_pin_with_hashes(lock):
    text = re.sub(r"(?m)^#.*\n", "", lock.read_text()).replace("\\\n", "")
    pin = re.compile(r"[\w.-]+===?[\w.+]+( +--hash=sha256:[0-9a-f]{64})+")
    wrong = [line for line in text.splitlines() if not pin.fullmatch(line)]
    assert wrong == [], f"run third_party/update-locks {lock}"

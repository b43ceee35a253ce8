"""The Dockerfile's RUN lines, in a shell whose commands only note their arguments. No image is built."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import dockerfile

STEPS = dockerfile.instructions("RUN")
# The parts of AITER's `jit` package that the prebuild calls, with a builder that only prints its arguments.
JIT_CORE = """
import json, os
AITER_CSRC_DIR = "csrc"
def get_args_of_build(name):
    return {"md_name": "", "srcs": [] if "absent" in name else [name], "blob_gen_cmd": "", "unused": None}
def build_module(md_name, srcs, blob_gen_cmd, hipify=False):
    print(json.dumps([md_name, srcs, blob_gen_cmd, os.environ["GPU_ARCHS"]]))
"""
MOE_RECIPES = """
def get_moe_ck2stages_prebuild_variants(csrc):
    return [{"md_name": "module_moe_ck2stages_b16", "blob_gen_cmd": "generate b16"}]
"""


@pytest.fixture
def run(tmp_path):
    """Run the step that reads an argument, with every absolute path moved under `tmp_path`."""
    tools, log = tmp_path / "bin", tmp_path / "log"
    for folder in ("bin", "tmp", "etc/libibverbs.d", "usr/lib/x86_64-linux-gnu/libibverbs", "opt/aiter"):
        (tmp_path / folder).mkdir(parents=True)
    log.touch()
    behaviours = {
        "curl": 'case "$5" in *missing*) exit 22;; esac; : > "$4"',
        "python3": f'case "$2" in *build_module*) exec {sys.executable} "$@";; esac',
    }
    for name in ("apt-get", "curl", "git", "python3", "rm"):
        (tools / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {log}\n{behaviours.get(name, "")}\n')
        (tools / name).chmod(0o755)
    (tools / "mkdir").symlink_to(shutil.which("mkdir"))

    def run_step(argument, **values):
        [step] = [step for step in STEPS if f"${argument}" in step]
        script = re.sub(r"""(?<=[ "'])/(?=(opt|tmp|usr|etc|var)/)""", f"{tmp_path}/", step)
        environment = {"PATH": str(tools), **dockerfile.arguments(), **values}
        done = subprocess.run(["/bin/sh", "-c", script], env=environment, capture_output=True, text=True)
        return done, log.read_text().replace(str(tmp_path), "")

    return run_step


@pytest.mark.skipif(not shutil.which("shellcheck") and not os.environ.get("CI"), reason="needs shellcheck")
def test_every_step_is_shellcheck_clean():
    script = "\n".join([*(f"export {name}=" for name in dockerfile.arguments()), *STEPS])
    command = ["shellcheck", "--shell=sh", "-"]
    checked = subprocess.run(command, input=script, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_every_build_argument_is_documented():
    page = (dockerfile.DOCKERFILE.parent / "docs" / "docker.md").read_text()
    assert set(re.findall(r"(?m)^\| `([A-Z_]+)` \|", page)) == dockerfile.arguments().keys()


@pytest.mark.parametrize("argument", ["AITER_COMMIT", "VERBS_PROVIDER_DEBS"])
def test_an_empty_argument_leaves_its_step_out(run, argument):
    done, commands = run(argument, **{argument: ""})
    assert (done.returncode, commands) == (0, "")


def test_aiters_modules_are_built_for_the_chosen_gpus_and_a_failure_is_a_warning(run, tmp_path):
    (utils := tmp_path / "opt/aiter/aiter/jit/utils").mkdir(parents=True)
    (utils.parent / "core.py").write_text(JIT_CORE)
    (utils / "moe_recipes.py").write_text(MOE_RECIPES)
    done, _ = run("AITER_MODULES", AITER_MODULES="module_quant module_absent module_moe_ck2stages_b16")
    assert done.returncode == 0 and re.findall(r"WARNING: (\w+)", done.stderr) == ["module_absent"]
    assert list(map(json.loads, done.stdout.splitlines())) == [
        ["module_quant", ["module_quant"], "", "gfx942;gfx950"],
        ["module_moe_ck2stages_b16", ["module_moe_ck2stages"], "generate b16", "gfx942;gfx950"],
    ]


def test_a_vendors_verbs_provider_is_installed_and_registered(run, tmp_path):
    (tmp_path / "usr/lib/x86_64-linux-gnu/libibverbs/libionic-rdmav34.so").touch()
    urls = "https://vendor.invalid/pool/libionic1.deb https://vendor.invalid/pool/ionic-common.deb"
    done, commands = run("VERBS_PROVIDER_DEBS", VERBS_PROVIDER_DEBS=urls)
    assert done.returncode == 0, done.stderr
    assert re.search(r"apt-get install .* /tmp/verbs/ionic-common.deb /tmp/verbs/libionic1.deb\n", commands)
    assert (tmp_path / "etc/libibverbs.d/ionic.driver").read_text() == "driver ionic\n"


def test_a_provider_that_cannot_be_downloaded_stops_the_build(run):
    urls = "https://vendor.invalid/missing.deb https://vendor.invalid/libionic1.deb"
    done, commands = run("VERBS_PROVIDER_DEBS", VERBS_PROVIDER_DEBS=urls)
    assert done.returncode != 0 and "apt-get" not in commands


@pytest.mark.parametrize(
    ("wheel", "installed"),
    [("", "/opt/atomlike[mooncake-rocm,remote-code]"), ("own.whl", "/opt/atomlike[remote-code] own.whl")],
)
def test_another_mooncake_replaces_the_default_one(run, wheel, installed):
    done, commands = run("MOONCAKE_WHEEL", MOONCAKE_WHEEL=wheel)
    assert done.returncode == 0 and re.findall(r"pip install --no-cache-dir (.*)", commands) == [installed]

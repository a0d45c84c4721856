"""Holding generated C to the compiler's warnings."""

import subprocess

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"]
AS_C, AS_CPP = ["cc", "-x", "c", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]


def succeeds(*command, text=None, **options):
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[:4000]
    return done.stdout


def assert_compiles_cleanly(*arguments, **options):
    for compiler in (AS_C, AS_CPP):
        succeeds(*compiler, *WARNINGS, *arguments, **options)

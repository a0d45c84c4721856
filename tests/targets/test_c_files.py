"""`export --to c`, as its users build it. The `c` engine's tests cover each operator and every fixture."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from rlexport.formats.spaces import Box, Dict, Discrete, MultiDiscrete
from rlexport.targets.c_files import export_c
from tests.built import linear_policy
from tests.cases import CARTPOLE, Case, assert_same, run_cli
from tests.compilers import AS_C, AS_CPP, WARNINGS, succeeds
from tests.contract import kinds
from tests.contract.kinds import LSTM, refused
from tests.released import ARTIFACTS

EXAMPLES = Path(__file__).parents[2] / "examples" / "c"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(artifact, name="policy.c", **options):
    assert export_c(read_bundle(Path(artifact), None), Path(name), **options).untested is None


def run_main(body, *names):
    """Build a program on the exports, under the sanitizers, and return what it prints."""
    includes = "".join(f'#include "{name}.h"\n' for name in names or ["policy"])
    Path("main.c").write_text(
        f"#include <math.h>\n#include <stdio.h>\n{includes}int main(void) {{ {body} }}\n"
    )
    sources = [f"{name}.c" for name in names or ["policy"]]
    succeeds("cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "main.c", *sources, "-lm")
    return succeeds("./a.out", env={"ASAN_OPTIONS": "detect_leaks=0"}).split()


@pytest.mark.parametrize("name", [*kinds.STATELESS, *kinds.STATEFUL, "2.1.0-ppo-torch-attention"])
def test_it_is_clean_c_and_cpp_and_states_its_memory(name, converted):
    export(converted(name))
    for compiler in (AS_CPP, AS_C):
        succeeds(*compiler, *WARNINGS, "-O2", "-fno-stack-protector", "-c", "policy.c")
        succeeds(compiler[0], "policy.o", *compiler[1:], *WARNINGS, "-O2", "policy_test.c", "-lm")
        assert succeeds("./a.out") == "The self-test passed.\n"
    structs = "observation", "decision", "state", "workspace"
    sizes = run_main("".join(f'printf("%zu ", sizeof(policy_{kind}));' for kind in structs))
    stated = re.findall(r"([\d,]+) for (?:an?|each) ", Path("policy.h").read_text())
    assert [size.replace(",", "") for size in stated] == sizes

    symbols = [line.split()[-2:] for line in succeeds("nm", "policy.o").splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtrU")  # No writable data.
    assert all(symbol.startswith("policy_") for kind, symbol in symbols if kind == "T")
    needed = " ".join(symbol for kind, symbol in symbols if kind == "U")
    assert not re.search("alloc|print|open", needed), needed


@pytest.mark.parametrize("name", [LSTM, kinds.FRAMES, kinds.CONTINUOUS, kinds.PIXELS])
def test_the_cpp_example_plays_like_rllib(name, converted):
    export(converted(name), graph="act")
    succeeds("c++", "-O2", "-I.", EXAMPLES / "play.cpp", "policy.c")
    steps = Case(name).episodes()[0]
    lines = [
        " ".join(map(str, [step["reward"] or 99 * (not at), *step["obs"].ravel().tolist()]))
        for at, step in enumerate(steps)
    ]
    played = succeeds("./a.out", text="\n".join(lines)).splitlines()
    assert_same(
        [np.array(line.split(), float) for line in played], [np.ravel(step["action"]) for step in steps]
    )


@pytest.mark.skipif(not shutil.which("mcs"), reason="needs Mono")
def test_the_csharp_example_acts(cartpole):
    export(cartpole)
    succeeds("cc", "-O2", "-shared", "-fPIC", "policy.c", "-o", "libpolicy.so", "-lm")
    succeeds("mcs", EXAMPLES / "Play.cs", "-out:Play.exe")
    assert (
        succeeds("mono", "Play.exe") == f"Action: {rlexport.load(cartpole).act([0.01, 0.02, -0.03, 0.04])}\n"
    )


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs QEMU and arm-none-eabi-gcc")
@pytest.mark.parametrize("name", [LSTM, kinds.CONTINUOUS])
def test_the_self_test_passes_on_a_cortex_m(name, converted):
    export(converted(name))
    board = "-mcpu=cortex-m4", "-mfloat-abi=hard", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"
    sources = EXAMPLES / "cortex_m_start.c", "policy.c", "policy_test.c"
    succeeds("arm-none-eabi-gcc", "-O2", *WARNINGS, *board, *sources, "-lm")
    emulator = "qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"
    assert "The self-test passed." in succeeds(*emulator, "-kernel", "a.out", text="")


def test_the_self_test_fails_on_a_changed_weight_and_fast_math_is_refused(cartpole):
    export(cartpole)
    with pytest.raises(AssertionError, match="without -ffast-math"):
        succeeds("cc", "-ffast-math", "-c", "policy.c")
    source = Path("policy.c")
    source.write_text(re.sub(r"= \{\n +[^,]+,", "= {\n 5.0f,", source.read_text(), count=1))
    succeeds("cc", "policy.c", "policy_test.c", "-lm")
    with pytest.raises(AssertionError, match="act gives another decision->dist_inputs"):
        succeeds("./a.out")


def test_two_policies_link_together(cartpole):
    export(cartpole, "pole.c")
    export(ARTIFACTS / LSTM, "old one.c", prefix="v1")
    body = "".join(
        f"static {name}_observation o{at}; static {name}_workspace w{at}; {name}_state s{at}; {name}_decision d{at};"
        f'{name}_reset(&s{at}); printf("%d ", {name}_act(&o{at}, 0, &s{at}, &d{at}, &w{at}));'
        f'printf("%f ", d{at}.dist_inputs[0]);'
        for at, name in enumerate(["pole", "v1"])
    )
    expected = [
        rlexport.load(artifact).episode().decide(np.zeros(size)).dist_inputs[0]
        for artifact, size in [(cartpole, 4), (ARTIFACTS / LSTM, 5)]
    ]
    assert_same(np.array(run_main(body, "pole", "old one"), float), [0, expected[0], 0, expected[1]])


def test_bad_input_gives_a_status_and_names_stay_comments(tmp_path):
    name = '*/ #error "ran" /* ??/\n#error ran \\'
    spaces = Dict({name: Box((2,)), "n": Discrete(3, start=1), "parts": MultiDiscrete((2, 2, 5))})
    export(linear_policy(tmp_path / "odd", spaces, Discrete(2), [0, 1], name=name, slope=4))
    assert "error" not in re.sub(r"/\* [^*/\\\n]* \*/", "", Path("policy.h").read_text())
    changes = [
        "o.values_2[2] = 4",
        "o.values_0[1] = NAN",
        "o.values_1[0] = 0",
        "o.values_1[0] = 4",
        "o.values_2[1] = 2",
        "s.phase = 0",
        "o.values_0[0] = 3e38f",
    ]
    body = "".join(
        "{ policy_observation o = {{0, 0}, {1}, {0, 0, 0}}; policy_state s; policy_decision d; policy_workspace w;"
        f'policy_reset(&s); {change}; int status = policy_act(&o, 0, &s, &d, &w); printf("%d%d ", status, s.phase); }}'
        for change in changes
    )
    assert run_main(body) == ["02", "11", "11", "11", "11", "10", "21"]


def test_the_command(cartpole):
    done = run_cli("export", cartpole.path, "--to", "c", "-o", "2 poles")
    assert "passes the probes" in done.stdout, done.stderr
    assert sorted(path.name for path in Path("2 poles").iterdir()) == [
        f"policy_2_poles{end}" for end in (".c", ".h", "_test.c")
    ]
    for words, said in [
        (["--to", "c", "-o", "2 poles"], "--overwrite"),
        (["-o", "a.c", "--prefix", "a b"], "--prefix takes a C name"),
        (["-o", 'a".c'], "ASCII letters"),
        (["-o", "a.c", "--opset", "15"], "--opset for --to onnx"),
        (["-o", "a.txt"], "name the format with --to"),
    ]:
        done = run_cli("export", cartpole.path, *words)
        assert done.returncode == 1 and said in done.stderr, done.stderr
    assert len(list(Path().iterdir())) == 1


def test_without_a_compiler(cartpole, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -m32")
    assert "did not run it. There is no C compiler" in run_cli("export", cartpole.path, "-o", "a.c").stdout
    with refused("needs-extra", "no C compiler 'no-such-cc'", "CC"):
        rlexport.load(cartpole, engine="c")


def test_what_c_lacks_is_refused(converted, monkeypatch):
    from rlexport.runtime.engines.in_c import functions, operators

    with monkeypatch.context() as patch, refused("unsupported", "lacks 'Tanh'"):
        patch.delitem(operators.OPERATORS, "Tanh")
        export(converted(CARTPOLE))
    monkeypatch.setattr(functions, "MAX_CONSTANTS", 1000)
    with refused("too-large", "1,000 weights"):
        export(converted(CARTPOLE))
    assert not list(Path().iterdir())

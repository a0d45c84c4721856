"""Finding a class in the user's project, and importing only what it needs. No framework is involved."""

import json
import subprocess
import sys
import textwrap

import pytest

# Opening code changes the import system, so each question gets a process.
ASK = """
import json, sys
from rlexport.isolation.guest.errors import Refusal
from rlexport.isolation.guest.project import Code, open_code, require_imports
from rlexport.isolation.guest.tracing.classes import open_fitting
from rlexport.isolation.guest.configs import NAME, revive

question, sources, notes = sys.argv[1], sys.argv[2:], []
del sys.argv[1:]
try:
    code = Code(sources) if "require_imports" in question else open_code(sources)
    model = lambda recorded=None: code.find_class("ModelV2", recorded)
    answer, notes = eval(question), [" ".join(pair) for pair in code.assumptions]
except (Refusal, ModuleNotFoundError) as error:
    answer = f"{getattr(error, 'code', 'missing')}: {error}"
print(json.dumps([answer, notes]))
"""
BASE = "class ModelV2: ...\n"
FAILS = "import absent_simulator\n"


def net(value, name="Net"):
    return f"{BASE}class {name}(ModelV2):\n    def value(self):\n        return {value}\n"


@pytest.fixture
def ask(tmp_path):
    def ask(files, sources=("project",), question="model()().value()"):
        for name, text in files.items():
            (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "project" / name).write_text(textwrap.dedent(text))
        command = [sys.executable, "-c", ASK, question, *sources]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        answer, ask.assumptions = json.loads(done.stdout.splitlines()[-1])
        assert not list(tmp_path.rglob("__pycache__"))
        assert str(tmp_path) not in str(ask.assumptions)
        return answer

    return ask


@pytest.mark.parametrize("source", ["project", "project/src/game", "project/src/game/nets/net.py"])
@pytest.mark.parametrize("packages", [[], ["src/game", "src/game/nets"]], ids=["namespace", "package"])
def test_layouts(ask, source, packages):
    files = {
        "src/game/nets/net.py": "from game.sizes import WIDTH\nfrom .parts import DEPTH\n"
        + net("WIDTH + DEPTH"),
        "src/game/nets/parts.py": "DEPTH = 2",
        "src/game/sizes.py": "WIDTH = 5",
        "train.py": "raise SystemExit('not a candidate')",
        "python2.py": "class Old(ModelV2):\n    print 'x'",
        ".hidden/net.py": net(0),
        "run/rllib_checkpoint.json": "",
        "run/net.py": net(0),
        "env/pyvenv.cfg": "",
        "env/lib/net.py": net(0),
    }
    assert ask(files | {f"{name}/__init__.py": "" for name in packages}, [source]) == 7
    assert ask.assumptions == []


def test_a_module_by_its_name(ask):
    assert ask({"__init__.py": FAILS, "net.py": net(3)}, ["project.net"]) == 3


@pytest.mark.parametrize(
    ("source", "recorded", "value"),
    [
        ("project", "b.net.Net", 2),
        ("project", "a.net.Net", 1),
        ("project", "__main__.Other", 3),
        ("project/a/net.py", "a.other.Other", 3),
        ("project/a/net.py", "b.net.Net", 1),
    ],
)
def test_by_the_recorded_name(ask, source, recorded, value):
    files = {"a/net.py": net(1), "b/net.py": net(2), "a/other.py": net(3, "Other")}
    assert ask(files, [source], f"model({recorded!r})().value()") == value


def test_another_class_does_not_stand_in_for_a_recorded_one(ask):
    assert ask({"net.py": net(1)}, question="model('this.Gone')").startswith("needs-code")
    assert ask({}, question="(code.find('this.s'), 'this' in sys.modules)") == [None, False]


@pytest.mark.parametrize("source", ["project", "project/nets.py"])
@pytest.mark.parametrize(
    "call", ["'player', nets.Large", "NAME, Big", "model_class=Big, model_name='player'"]
)
def test_by_a_registration_in_another_files_function(ask, source, call):
    launch = f"""
        import nets
        raise SystemExit
        NAME = "player"
        def main():
            from nets import Large as Big
            ModelCatalog.register_custom_model("other", nets.Small)
            ModelCatalog.register_custom_model({call})
    """
    files = {"nets.py": net(1, "Small") + net(2, "Large"), "launch.py": launch}
    assert ask(files, [source], "model('player')().value()") == 2
    assert ask.assumptions == []


def test_each_offered_choice_works(ask):
    files = {f"{name}/net.py": "from sizes import WIDTH\n" + net("WIDTH") for name in "ab"}
    refusal = ask(files | {"a/sizes.py": "WIDTH = 1", "b/sizes.py": "WIDTH = 2"})
    assert [ask({}, line.split()[1::2]) for line in refusal.splitlines()[1:]] == [1, 2]
    refusal = ask({}, ["project/a/net.py:Net", "project/b/net.py:Net"])
    assert [ask({}, line.split()[1::2]) for line in refusal.splitlines()[1:]] == [1, 2]


def test_the_weights_choose_and_each_folder_keeps_its_neighbours(ask):
    files = {f"{name}/net.py": "from sizes import WIDTH\n" + net("WIDTH") for name in "ab"}
    files |= {"a/sizes.py": "WIDTH = 1", "b/sizes.py": "WIDTH = 2"}
    fit = "open_fitting(code, lambda: {}[model()().value()])"
    assert ask(files, question=fit.format({2: "second"})) == "second"
    assert "fit each of them" in ask({}, question=fit.format({1: 0, 2: 0}))
    assert ask({}, question=fit.format({})).startswith("mismatch")
    assert (
        ask({"a/sizes.py": FAILS + "WIDTH = absent_simulator.W"}, question=fit.format({2: "second"}))
        == "second"
    )
    assert "could not be tried" in ask.assumptions[-1]


@pytest.mark.parametrize(
    ("recorded", "value", "is_assumed"), [("net.Net", 2, False), ("v1.net.Net", 1, False), ("mine", 2, True)]
)
def test_a_neighbour_and_its_namesake_above(ask, recorded, value, is_assumed):
    files = {"sizes.py": "WIDTH = 1", "v1/sizes.py": "WIDTH = 2"}
    files["v1/net.py"] = "from sizes import WIDTH\n" + net("WIDTH")
    assert ask(files, question=f"model({recorded!r})().value()") == value
    assert [text.endswith("--code v1/net.py") for text in ask.assumptions] == [True] * is_assumed


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("WIDTH = vars(argparse.ArgumentParser().parse_args()).get('width', 3)", "the command line"),
        ("WIDTH = int(os.environ.get('NET_WIDTH', 3))", "'NET_WIDTH'"),
        ("WIDTH = 5 if os.path.exists('wide.yaml') else 3", "'wide.yaml'"),
        ("unused = argparse.ArgumentParser().parse_args()\nWIDTH = 3", None),
        ("WIDTH = 3 if os.getenv('PATH') else 4", None),
    ],
)
def test_what_a_class_takes_from_outside_is_an_assumption(ask, statement, named):
    files = {"sizes.py": f"import argparse, os\n{statement}", "net.py": "import sizes\n" + net("sizes.WIDTH")}
    assert ask(files) == 3
    assert [named in text and "code_defaults=true" in text for text in ask.assumptions] == [True] * bool(
        named
    )


def test_namesakes_are_told_apart_by_their_modules(ask):
    files = {"red/model.py": net(1), "blue/model.py": net(2)}
    question = "vars(code).update(_recorded=['red.model.Net', 'blue.model.Net']) or model('blue.model.Net')().value()"
    assert ask(files, ["project/red/model.py:Net", "project/blue/model.py:Net"], question) == 2
    only_red = question.replace(
        "model('blue.model.Net')", "code.find_class('ModelV2', 'blue.model.Net', is_only=False)"
    )
    assert ask({}, ["project/red/model.py"], only_red).startswith("needs-code")


def test_a_huge_folder_is_refused(ask):
    assert ask({f"{at}.py": "" for at in range(5001)}).startswith("too-large")


def test_a_name_in_the_config_must_agree_with_its_module(ask):
    files = {"parts.py": "def gelu(): return 4"}
    assert ask(files, question="revive({NAME: ('parts.gelu', 'key')}, code)()") == 4
    assert ask({}, question="revive({NAME: ('library.gelu', 'key')}, code)()").startswith("needs-settings")


@pytest.mark.parametrize(
    ("statements", "value"),
    [
        ("X = 1\nX = 2", 2),
        ("A = 1\nB = A\nA = 5\nX = A + B", 6),
        ("X = [1]\nX.append(2)\nX += [3]", [1, 2, 3]),
        ("A = [1]\nB = len(A)\nA.append(2)\nX = [A, B]", [[1, 2], 1]),
        ("X = {'a': {}}\nalias = X['a']\nalias['b'] = 1", {"a": {"b": 1}}),
        ("X = 1\ndef change():\n    global X\n    X = 2\nchange()", 2),
        ("X = {}\ndef fill(into):\n    into['a'] = 1\nfill(X)", {"a": 1}),
        ("X = []\ndef listed(f):\n    X.append(f.__name__)\n@listed\ndef a(): ...", ["a"]),
        ("X = 0\nfor at in range(4):\n    X += at", 6),
        ("def get(a: absent_simulator.A = 2): return a\nX = get()", 2),
        ("from sizes import get, X\nget(X)", 8),
        ("X = 1\nif __name__ == '__main__':\n    X = 2", 1),
        ("def max(*_): return 9\nX = max(1, 2)", 9),
        ("X = 1\nfrom sizes import *", 8),
        ("from sizes import BROKEN, X", 8),
        ("import sizes\nsizes.X = 3\nX = sizes.get()", 3),
        ("import sys\nsys.path.append('project/.deep')\nfrom deep import X", 4),
        ("try:\n    from sizes import BROKEN as X\nexcept ImportError:\n    X = 5", 5),
        ("X = 1\nprint(X)\nopen('ran', 'w')\nwhile True:\n    print(X)", 1),
    ],
)
def test_what_follows_a_failure_has_the_value_of_a_whole_run(ask, tmp_path, statements, value):
    sizes = FAILS + "BROKEN = absent_simulator.W\nX = 8\ndef get(): return X"
    files = {"net.py": net("X") + FAILS + statements, "sizes.py": sizes, ".deep/deep.py": "X = 4"}
    assert ask(files) == value
    assert "net.py, line 5: absent_simulator is not installed" in ask.assumptions[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "statements",
    [
        "X = 1\n" + FAILS + "X = absent_simulator.W",
        "X = {}\n" + FAILS + "X['a'] = absent_simulator.W",
        "X = []\nfor at in range(2):\n    X.append(at)\n    import absent_simulator",
        FAILS + "try:\n    X = absent_simulator.W\nexcept Exception:\n    X = 1",
        "from absent_simulator import *",
    ],
)
def test_a_name_is_never_half_built(ask, statements):
    refusal = ask({"net.py": net("X") + statements})
    assert refusal.startswith("code-failed: The code needs what net.py, line")
    assert "absent_simulator" in refusal


def test_a_failure_that_the_model_catches_still_counts(ask):
    source = (
        FAILS
        + net("guess()")
        + "def guess():\n  try: return absent_simulator.W\n  except Exception: return 1"
    )
    question = "model()().value(), code.raise_caught_failure()"
    assert ask({"net.py": source}, question=question).startswith("code-failed")


@pytest.mark.parametrize(
    "failure",
    [
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('x')\nargs = parser.parse_args()",
        "import ray\nray.init()",
        "import pathlib\nopen(pathlib.Path(__file__).with_name('absent'))",
    ],
)
def test_other_failures(ask, failure):
    assert ask({"net.py": f"{failure}\n{net(1)}", "ray.py": "import os\ndef init(): os._exit(1)"}) == 1
    assert len(ask.assumptions) == 1


def test_a_plain_import_works_afterwards(ask):
    files = {"game/__init__.py": FAILS, "game/net.py": FAILS + net(1)}
    assert ask(files, question="__import__('pickle').loads(b'cgame.net\\nNet\\n.')().value()") == 1


def test_old_names(ask):
    source = "import numpy as np\nimport gym.spaces\nfrom gym.spaces import Box\n"
    files = {
        "net.py": source + net("[np.float(np.product([2, 3])), gym.spaces.Box, Box, hasattr(np, 'float')]"),
        "gym.py": "raise ImportError",
        "gymnasium/__init__.py": "",
        "gymnasium/spaces.py": "Box = 'box'",
    }
    assert ask(files) == [6, "box", "box", False]
    assert "float for numpy.float" in ask.assumptions[-1]


@pytest.mark.parametrize(
    ("body", "is_needed"),
    [
        ("SIZE = absent_simulator.W", True),
        ("def __init__(self):\n        self.size = size()", True),
        ("def forward(self):\n        import absent_simulator", True),
        ("def render(self):\n        size()", False),
        ("def __init__(self, a=0):\n        self.size = a and size()", False),
        ("def __init__(self, a=1):\n        if a:\n            return\n        size()", False),
        ("def __init__(self, size=int):\n        size()", False),
    ],
)
def test_a_needed_package_is_missed_before_anything_runs(ask, body, is_needed):
    files = {
        "net.py": f"from parts import size\n{FAILS}{BASE}class Net(ModelV2):\n    {body}",
        "parts.py": FAILS + "def size():\n    return absent_simulator.W",
    }
    answer = ask(files, question="require_imports(code, 'ModelV2', 'player')")
    assert (answer or "").startswith("missing: No module named 'absent_simulator'") == is_needed

"""What only a loaded policy promises."""

import gc
import json
import pickle
import shutil
import subprocess
import sys
import weakref
from html.parser import HTMLParser
from pathlib import Path

import fsspec
import numpy as np
import pytest

import rlexport
from rlexport.formats.spaces import Box, Dict, Discrete, Tuple
from rlexport.formats.spec import Assumption
from tests.built import linear_policy
from tests.cases import CARTPOLE, Case, assert_same
from tests.contract.kinds import LSTM, play, refused, steps


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout)


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["deleted", "truncated", "zeroed"],
)
def test_what_happens_to_the_files_after_loading_has_no_effect(cartpole, tmp_path, harm):
    policy = rlexport.load(shutil.copytree(cartpole, tmp_path / "copy"))
    for path in list((tmp_path / "copy").rglob("*.*")):
        harm(path)
    Case(CARTPOLE).assert_matches(policy)
    Case(CARTPOLE).assert_matches(pickle.loads(pickle.dumps(policy)))
    options = {"explore": True, "seed": 1}
    assert policy.decide([0] * 4, **options).logp == rlexport.load(cartpole).decide([0] * 4, **options).logp


def test_a_pickled_episode_goes_on_in_another_process(converted, tmp_path):
    episode = rlexport.load(shutil.copytree(converted(LSTM), tmp_path / "copy")).episode()
    shutil.rmtree(tmp_path / "copy")
    play(episode, steps(LSTM)[:3])
    code = (
        "import pickle, sys; episode, step = pickle.load(sys.stdin.buffer);"
        "print(episode.decide(step['obs'], step['reward']).dist_inputs.tolist())"
    )
    found = run_python(code, input=pickle.dumps((episode, steps(LSTM)[3])))
    assert_same(found, steps(LSTM)[3]["dist_inputs"])


def test_loading_and_acting_import_four_packages(cartpole):
    code = (
        "import json, sys; before = set(sys.modules); import rlexport;"
        "rlexport.load(sys.argv[1]).decide([0, 0, 0, 0], explore=True, seed=1);"
        "print(json.dumps([name for name in set(sys.modules) - before if hasattr(sys.modules[name], '__file__')]))"
    )
    imported = run_python(code, cartpole.path)
    packages = {name.split(".")[0] for name in imported if not name.startswith("_")} - sys.stdlib_module_names
    # msgspec takes typing_extensions where it finds it.
    assert packages - {"typing_extensions"} == {"msgspec", "numpy", "onnxruntime", "rlexport", "safetensors"}
    assert {name.split(".")[1] for name in imported if name.startswith("rlexport.")} == {
        "errors",
        "options",
        "types",
        "storage",
        "formats",
        "runtime",
    }


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_archive_loads(cartpole, tmp_path, kind, wrapped):
    place = (cartpole.path.parent, cartpole.path.name) if wrapped else (cartpole.path, ".")
    Case(CARTPOLE).assert_matches(rlexport.load(shutil.make_archive(tmp_path / "my model", kind, *place)))


def test_an_archive_from_a_mac_loads(cartpole, tmp_path):
    shutil.copytree(cartpole, tmp_path / "all" / "model")
    (tmp_path / "all" / "__MACOSX" / "model").mkdir(parents=True)
    for litter in ("__MACOSX/model/._spec.json", ".DS_Store", "._model"):
        (tmp_path / "all" / litter).write_bytes(b"\0\5\x16\7")
    assert (
        rlexport.load(shutil.make_archive(tmp_path / "m", "zip", tmp_path / "all")).artifact_id == cartpole.id
    )


def test_a_url_loads(cartpole, tmp_path):
    store = fsspec.filesystem("memory")
    store.put(str(cartpole.path), "/loading/model", recursive=True)
    store.put(shutil.make_archive(tmp_path / "model", "zip", cartpole), "/loading/model.zip")
    for url in ("memory://loading/model", "memory://loading/model.zip", cartpole.path.as_uri()):
        assert rlexport.load(url).artifact_id == cartpole.id
    store.pipe("/loading/model/default_policy/act.onnx", b"cut")
    with refused("corrupt", "memory://loading/model", "act.onnx"):
        rlexport.load("memory://loading/model")
    store.rm("/loading", recursive=True)


def test_what_is_no_artifact_is_refused(tmp_path):
    with refused("not-found", "rlexport convert"):
        rlexport.load(Case(CARTPOLE).checkpoint)
    with refused("not-found", "does not exist"):
        rlexport.load(tmp_path / "nothing")
    for nonsense in (None, 3, "", "a\0b"):
        with refused("bad-argument"):
            rlexport.load(nonsense)


def test_a_dropped_policy_is_freed_without_a_collection(cartpole):
    policy = rlexport.load(cartpole)
    policy.decide([0] * 4)
    held = weakref.ref(policy._runner.engine)
    gc.disable()
    try:
        del policy
        assert held() is None
    finally:
        gc.enable()


def test_weights_are_a_copy(cartpole):
    policy = rlexport.load(cartpole)
    assert {(256, 4), (256, 256), (2, 256)} <= {array.shape for array in policy.weights.values()}
    for array in policy.weights.values():
        array[...] = 0
    assert any(array.any() for array in policy.weights.values())
    Case(CARTPOLE).assert_matches(policy)


def test_names_in_the_notebook_table_stay_text(tmp_path):
    name, tags, texts = '<img src=x onerror="go()">&amp;', set(), []
    assumptions = [Assumption(name, name)]
    folder = linear_policy(
        tmp_path / "a", Dict({name: Discrete(2)}), Discrete(2), [0, 1], name=name, assumptions=assumptions
    )
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(rlexport.load(folder)._repr_html_())
    assert tags == {"table", "tr", "th", "td"}
    assert sum(name in text for text in texts) == 4


def test_an_overflow_gives_no_action(tmp_path):
    policy = rlexport.load(linear_policy(tmp_path / "a", Box((2,)), Discrete(2), [0, 1], slope=4))
    episode = policy.episode()
    for ask in (policy.act, episode.act):
        with refused("not-finite"):
            ask([3e38, 3e38])
    assert episode.state is None
    with refused("not-finite", "row 1"):
        policy.act_batch([[0, 0], [3e38, 3e38]])


def test_a_sample_that_overflows_gives_no_action(tmp_path):
    policy = rlexport.load(linear_policy(tmp_path / "a", Box((1,)), Box((1,)), [0, 0], slope=1))
    assert policy.act(100) == 100
    with refused("not-finite"):
        policy.act(100, explore=True)


def test_a_square_tuple_of_batches_is_not_transposed(tmp_path):
    space = Tuple((Box(()), Box(())))
    policy = rlexport.load(linear_policy(tmp_path / "a", space, Box((1,)), [0, 0], slope=1))
    assert policy.act_batch((np.array([1, 2]), np.array([10, 20]))) == [11, 22]
    assert policy.act_batch(((1, 2), (10, 20))) == policy.act_batch([(1, 2), (10, 20)]) == [3, 30]

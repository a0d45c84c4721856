"""The local copy of a store's models. `file://` is the store, so that a test can change it between two looks."""

import logging
import shutil
from contextlib import ExitStack

import pytest

import rlexport
from rlexport.formats.folders import find_versions, read_pin
from rlexport.storage.stores import Location
from rlexport.workflows import mirror as mirror_module
from rlexport.workflows.mirror import Mirror, mirrored
from tests.cases import CARTPOLE, Case
from tests.servers import publish, retrained
from tests.stores import web_server


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return retrained(Case(CARTPOLE), 1, tmp_path_factory.mktemp("second") / "artifact")


@pytest.fixture
def store(cartpole, tmp_path):
    publish(cartpole, tmp_path / "store" / "walker" / "7")
    return tmp_path / "store"


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.fixture(params=["file", "http"])
def mirror(request, store, copy):
    with web_server(store) as url:
        mirror = Mirror(Location(url if request.param == "http" else store.as_uri()), copy)
        mirror.update()
        yield mirror


def versions(model):
    return {label: rlexport.Artifact(folder).id for label, folder in find_versions(model).items()}


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def test_versions_models_and_pins_come_change_and_go(mirror, store, copy, cartpole, second, caplog):
    publish(second, store / "walker" / "7")
    publish(cartpole, store / "walker" / "8")
    publish(cartpole, store / "plain")
    publish(cartpole, store / ".hidden" / "1")
    (store / "walker" / "pin").write_text("7")
    mirror.update()
    assert versions(copy / "walker") == {"8": cartpole.id, "7": second.id}
    assert sorted(path.name for path in copy.iterdir()) == ["plain", "walker"]
    assert (copy / "walker" / "pin").read_text() == "7"
    (store / "walker" / "pin").unlink()
    shutil.rmtree(store / "walker" / "8")
    mirror.update()
    assert [path.name for path in (copy / "walker").iterdir()] == ["7"]
    shutil.rmtree(store / "walker")
    mirror.update()
    assert [path.name for path in copy.iterdir()] == ["plain"] and errors(caplog) == []


def test_a_version_appears_only_when_it_is_whole(mirror, store, copy, second, caplog):
    shutil.copytree(second, store / "walker" / "8", ignore=shutil.ignore_patterns("weights.*"))
    for _ in range(2):
        mirror.update()
    assert list(versions(copy / "walker")) == ["7"]
    [logged] = errors(caplog)
    assert "walker/8/default_policy/weights.safetensors is missing" in logged and str(copy) not in logged
    shutil.copytree(second, store / "walker" / "8", dirs_exist_ok=True)
    mirror.update()
    assert versions(copy / "walker")["8"] == second.id


def test_a_store_that_is_suddenly_empty_deletes_nothing(mirror, store, copy, cartpole, caplog):
    shutil.rmtree(store / "walker")
    for _ in range(2):
        mirror.update()
    assert versions(copy / "walker") == {"7": cartpole.id}
    [logged] = errors(caplog)
    assert "lists no artifact now" in logged


@pytest.mark.parametrize("pin", ["7", "7 90\n8 10", "8"])
def test_no_moment_shows_a_version_that_the_pin_holds_back(pin, mirror, store, copy, second, monkeypatch):
    def answering():
        labels = list(find_versions(copy / "walker"))
        return read_pin(copy / "walker", labels) or {labels[0]: 1}

    def observed(function):
        def call(*arguments):
            result = function(*arguments)
            seen.append(answering())
            return result

        return call

    seen = []
    monkeypatch.setattr(Mirror, "_copy", observed(Mirror._copy))
    monkeypatch.setattr(mirror_module, "_write_pin", observed(mirror_module._write_pin))
    for label in ("8", "9"):
        publish(second, store / "walker" / label)
    (store / "walker" / "pin").write_text(pin)
    mirror.update()
    wanted = read_pin(store / "walker", ["7", "8", "9"])
    assert seen[-1] == wanted and all(shares in ({"7": 1}, wanted) for shares in seen)


def test_a_pin_that_is_newer_than_the_listing_waits_for_the_next(mirror, store, copy, second, monkeypatch):
    def releasing(location):
        monkeypatch.undo()
        listed = location.files()
        publish(second, store / "walker" / "8")
        (store / "walker" / "pin").write_text("8")
        return listed

    def pin_after_a_look():
        mirror.update()
        return (copy / "walker" / "pin").read_text()

    (store / "walker" / "pin").write_text("7")
    monkeypatch.setattr(Location, "files", releasing)
    mirror.update()
    assert not (copy / "walker" / "pin").exists()
    assert pin_after_a_look() == "8"
    (store / "walker" / "pin").write_text("typo")
    assert [pin_after_a_look() for _ in range(3)] == ["8", "typo", "typo"]


def test_what_is_mirrored(store, cartpole, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "zip", cartpole)
    (tmp_path / "empty").mkdir()
    with ExitStack() as stack:
        for source in (
            store,
            Case(CARTPOLE).checkpoint.as_uri(),
            f"file://{archive}",
            f"{store.as_uri()}/typo",
        ):
            assert mirrored(source, 0, stack) is None
        assert mirrored((tmp_path / "empty").as_uri(), 0, stack).is_dir()
        copy = mirrored(cartpole.path.as_uri(), 0, stack)
        assert (copy.name, versions(copy)) == (cartpole.path.name, {None: cartpole.id})
        (store / "walker" / "7" / "default_policy" / "act.onnx").unlink()
        with pytest.raises(rlexport.Error, match=r"act\.onnx is missing"):
            mirrored(store.as_uri(), 0, stack)
    assert not copy.exists()

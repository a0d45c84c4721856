"""Web servers, and the secrets in a URL."""

import re
import shutil
import threading
import traceback
from pathlib import Path

import fsspec
import pytest

import rlexport
from rlexport.storage import stores
from rlexport.storage.fetching import fetched
from rlexport.storage.paths import without_secrets
from tests.cases import CARTPOLE, Case, run_cli
from tests.stores import Files, web_server


def names(source):
    with fetched(source) as path:
        return path.name, sorted(
            file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()
        )


def signed(url, path):
    return f"{url.replace('://', '://me:hunter2@')}/{path}?Signature=abc%2Fxyz9"


def test_names_from_index_pages_keep_their_letters(tmp_path):
    files = ["100% a&b#c.txt", "lr=0.1,é/模型 1.pkl"]
    for name in files:
        (tmp_path / "my run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my run" / name).write_text("x")
    with web_server(tmp_path) as url:
        for source in (f"{url}/my%20run", f"{url}/my run/", signed(url, "my%20run/")):
            assert names(source) == ("my run", files)


def test_links_that_sort_a_page_or_leave_it_are_no_files(tmp_path):
    links = ["?C=N;O=D", "../", "/", "#top", "mailto:me@example.com", "a&amp;b", "./c"]
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    for name in ("a&b", "c"):
        (tmp_path / "run" / name).write_text("x")
    with web_server(tmp_path) as url:
        assert names(f"{url}/run") == ("run", ["a&b", "c"])


def test_a_page_that_fails_is_no_empty_folder(tmp_path):
    class Failing(Files):
        def do_GET(self):
            self.send_error(503) if "inner" in self.path else super().do_GET()

    (tmp_path / "run" / "inner").mkdir(parents=True)
    (tmp_path / "run" / "a").write_text("x")
    with web_server(tmp_path, Failing) as url, pytest.raises(rlexport.Error, match="503"):
        names(f"{url}/run")


def test_an_artifact_needs_no_index_page(cartpole):
    class Unlisted(Files):
        def list_directory(self, _):
            self.send_error(403)

    with web_server(cartpole.path.parent, Unlisted) as url:
        assert rlexport.load(f"{url}/{cartpole.path.name}").artifact_id == cartpole.id


def test_only_silence_ends_a_download(tmp_path, monkeypatch):
    done = threading.Event()

    class Silent(Files):
        def copyfile(self, *_):
            done.wait(30)

    (tmp_path / "run.zip").write_text("x")
    monkeypatch.setattr(stores, "PATIENCE", 0.2)
    with web_server(tmp_path, Silent) as url:
        with pytest.raises(rlexport.Error, match=r"Cannot (read|download).*Timeout"):
            names(f"{url}/run.zip")
        done.set()
    assert stores.Location(url)._open()[0].client_kwargs["timeout"].total is None


def test_proxy_variables_apply(cartpole, tmp_path, monkeypatch):
    class Proxy(Files):
        def translate_path(self, path):
            return super().translate_path(path.removeprefix(origin))

    shutil.make_archive(tmp_path / "behind" / "model", "zip", cartpole)
    with web_server(tmp_path / "nothing") as origin, web_server(tmp_path / "behind", Proxy) as proxy:
        with pytest.raises(rlexport.Error, match="nothing at"):
            rlexport.load(f"{origin}/model.zip")
        with monkeypatch.context() as patch:
            patch.setenv("http_proxy", proxy)
            patch.setenv("no_proxy", "")
            assert rlexport.load(f"{origin}/model.zip").artifact_id == cartpole.id


def test_the_users_fsspec_config_still_applies(tmp_path, monkeypatch):
    class Guarded(Files):
        def send_head(self):
            return super().send_head() if self.headers["X-Token"] == "t" else self.send_error(401)

    (tmp_path / "a").write_text("x")
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"X-Token": "t"}}})
    with web_server(tmp_path, Guarded) as url:
        assert names(url)[1] == ["a"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:1/a?sig=1", "https://host:1/a"),
        ("https://me:p@w@host/a", "https://host/a"),
        ("s3://KEY:se/cr?et@bucket/a", "s3://bucket/a"),
        ("https:/token@host/a", "https://host/a"),
        ("https://host/a?mail=me@there&sig=1", "https://host/a"),
        ("https://host:1/a@b", "https://host:1/a@b"),
        ("https://[::1]:1/a@b", "https://[::1]:1/a@b"),
        ("folder/a@b?c", "folder/a@b?c"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert without_secrets(url) == shown


def test_no_traceback_holds_a_secret(cartpole, tmp_path):
    class Denying(Files):
        def send_head(self):
            return self.send_error(403) if "denied" in self.path else super().send_head()

    (tmp_path / "damaged.zip").write_text("x")
    shutil.copytree(cartpole, tmp_path / "model")
    (tmp_path / "model" / "default_policy" / "act.onnx").unlink()
    with web_server(tmp_path, Denying) as url:
        sources = [signed(url, name) for name in ("denied.zip", "missing", "damaged.zip", "model")]
        sources += [Path(sources[0]), signed("nonsense://host", "a"), signed("http://127.0.0.1:port", "a")]
        for source in sources:
            for function in (rlexport.load, rlexport.convert):
                with pytest.raises(rlexport.Error) as caught:
                    function(source)
                printed = "".join(traceback.format_exception(caught.value))
                assert "hunter2" not in printed and "xyz9" not in printed


def test_no_command_prints_a_secret(tmp_path):
    shutil.make_archive(tmp_path / "run", "zip", Case(CARTPOLE).checkpoint)
    with web_server(tmp_path) as url:
        shown = run_cli("inspect", signed(url, "run.zip"))
        refused = run_cli("watch", signed(url, "run"), "-o", tmp_path / "models")
    assert shown.stdout.endswith(f"convert '{url.replace('://', '://***@')}/run.zip?***'\n")
    assert f"'{url}/run' can't be watched" in refused.stderr
    misplaced = run_cli("convert", "run", signed(url, "model"))
    assert misplaced.returncode == 2 and f"{url.replace('://', '://***@')}/model?***" in misplaced.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "model", "models", "models.zip", "missing"])
def test_nor_does_any_other_on_any_source(name, cartpole, tmp_path):
    shutil.copytree(Case(CARTPOLE).checkpoint, tmp_path / "run")
    shutil.copytree(cartpole, tmp_path / "model")
    shutil.make_archive(
        tmp_path / "models", "zip", shutil.copytree(cartpole, tmp_path / "models" / "1").parent
    )
    (tmp_path / "out").mkdir()
    with web_server(tmp_path) as url:
        source = signed(url, name)
        for words in [
            ("inspect", source),
            ("inspect", source, "--json"),
            ("inspect", source, "--starter", "net.py"),
            ("convert", source),
            ("convert", source, "--all", "-o", "all"),
            ("convert", source, "--weights-only"),
            ("export", source, "--to", "onnx", "-o", "a.onnx"),
            ("eval", source, "--env", "CartPole-v1", "--episodes", 1, "--json", "--log-level", "debug"),
            ("verify", source, "--policy", "typo"),
            ("serve", source, "--port", url.rpartition(":")[2]),  # The port is taken.
        ]:
            done = run_cli(*words, cwd=tmp_path / "out")
            printed = done.stdout + done.stderr
            assert done.returncode in (0, 1) and printed, words
            assert not re.search("hunter2|xyz9|Traceback", printed), printed

"""Paths, archives and URLs."""

import gzip
import io
import stat
import sys
import tarfile
import zipfile
from pathlib import Path

import fsspec
import pytest

from rlexport.errors import Error
from rlexport.storage import archives
from rlexport.storage.fetching import fetched


def write(archive, members):
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
            for name, content in members.items():
                file.writestr(name, content)
        return archive
    with tarfile.open(archive, "w:" + archive.suffix[1:].replace("tar", "").replace("tgz", "gz")) as file:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname, content = *content, b""
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))
    return archive


def contents(source, **options):
    with fetched(source, **options) as path:
        return {
            file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()
        }


def refusal(source):
    with pytest.raises(Error) as caught:
        contents(source)
    return f"{caught.value.code}: {caught.value}"


both_kinds = pytest.mark.parametrize("name", ["run.zip", "run.tar.gz"])


@pytest.fixture
def store():
    store = fsspec.filesystem("memory")
    yield store
    store.store.clear()
    store.pseudo_dirs[:] = [""]


def test_a_local_path_is_left_as_it_is(tmp_path):
    (tmp_path / "folder.zip").mkdir()
    for path in (
        tmp_path,
        tmp_path / "missing",
        tmp_path / "folder.zip",
        write(tmp_path / "a.zip", {}).parent,
    ):
        with fetched(str(path)) as same:
            assert same == path


@pytest.mark.parametrize("name", ["run.zip", "run.tar", "run.tgz", "run.tar.gz", "run.tar.bz2", "run.tar.xz"])
def test_an_archive_stands_for_its_only_folder_and_is_cleaned_up(tmp_path, name):
    archive = write(
        tmp_path / name, {"top/a": b"1", "top\\sub\\é b": b"2", "__MACOSX/top/._a": b"", "._top": b""}
    )
    assert contents(archive) == {"a": b"1", "sub/é b": b"2"}
    with fetched(archive) as path:
        assert path.name == "top"
    assert not path.exists()


@both_kinds
@pytest.mark.parametrize("member", ["../out", "a/../../out", "..\\out", "C:\\out", "a/" * 100 + "b"])
def test_a_name_cannot_lead_outside(tmp_path, name, member):
    assert "outside its folder" in refusal(write(tmp_path / name, {member: b"x"}))


def test_absolute_names_and_links_stay_inside(tmp_path):
    (tmp_path / "secret").write_bytes(b"secret")
    members = {
        "/a": b"1",
        "copy": (tarfile.LNKTYPE, "a"),
        "hard": (tarfile.LNKTYPE, str(tmp_path / "secret")),
        "soft": (tarfile.SYMTYPE, str(tmp_path)),
        "soft/secret": b"changed",
        "pipe": (tarfile.FIFOTYPE, ""),
    }
    assert contents(write(tmp_path / "run.tar", members)) == {
        "a": b"1",
        "copy": b"1",
        "soft/secret": b"changed",
    }
    assert (tmp_path / "secret").read_bytes() == b"secret"


@both_kinds
def test_a_link_is_named_as_one(tmp_path, name, caplog):
    archive = write(
        tmp_path / name, {"a": b"1"} if "zip" in name else {"a": b"1", "b": (tarfile.SYMTYPE, "a")}
    )
    if "zip" in name:
        link = zipfile.ZipInfo("b")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        with zipfile.ZipFile(archive, "a") as file:
            file.writestr(link, "a")
    assert contents(archive) == {"a": b"1"}
    assert "holds links, which are never followed: 'b'" in caplog.text
    with pytest.raises(Error, match=r"b is missing\n.*holds links"), fetched(archive):
        raise Error("corrupt", "b is missing")


@pytest.mark.parametrize(("name", "encoding"), [("é模型", "utf-8"), ("éü", "cp437")])
def test_a_name_in_a_zip_without_the_utf8_flag(tmp_path, name, encoding):
    stored = name.encode(encoding)
    archive = write(tmp_path / "run.zip", {"a/" + "x" * len(stored): b"1", "b": b"2"})
    archive.write_bytes(archive.read_bytes().replace(b"a/" + b"x" * len(stored), b"a/" + stored))
    assert contents(archive) == {f"a/{name}": b"1", "b": b"2"}


@both_kinds
def test_a_damaged_archive(tmp_path, name):
    archive = write(tmp_path / name, {"a": bytes(range(256)) * 20})
    whole = archive.read_bytes()
    for content in (whole[:-6], whole[: len(whole) // 2], whole[:90] + b"??" + whole[92:], b"", b"words"):
        archive.write_bytes(content)
        assert f"{name}' is truncated or damaged" in refusal(archive)
    archive.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(archive)


@both_kinds
def test_expansion_is_limited(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "RATIO_FLOOR", 2**16)
    monkeypatch.setattr(archives, "MAX_FILES", 5)
    assert "too-large" in refusal(write(tmp_path / name, {"a": bytes(2**22)}))
    assert "too-large" in refusal(write(tmp_path / name, dict.fromkeys("abcdef", b"")))


def test_a_tar_header_counts_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "RATIO_FLOOR", 2**16)
    (tmp_path / "run.tgz").write_bytes(gzip.compress(tarfile.TarInfo("a" * 2**22).tobuf()))
    assert "too-large" in refusal(tmp_path / "run.tgz")


def test_a_url_brings_its_folder_and_the_named_neighbours(store):
    store.pipe(
        {"/bucket/trial/last/a": b"1", "/bucket/trial/last-not/b": b"2", "/bucket/trial/last.meta": b"3"}
    )
    assert (
        contents("memory://bucket/trial/last/") == contents(Path("memory://bucket/trial/last")) == {"a": b"1"}
    )
    with fetched("memory://bucket/trial/last", beside=["{}.meta", "absent"]) as path:
        assert sorted(item.name for item in path.parent.iterdir()) == ["last", "last.meta"]
        assert path.parent.name == "trial"


def test_a_url_of_an_archive(store, tmp_path):
    store.pipe("/bucket/run.zip", write(tmp_path / "run.zip", {"a": b"1"}).read_bytes())
    assert contents("memory://bucket/run.zip") == {"a": b"1"}


def test_messages_name_the_source_and_not_its_copy(store):
    store.pipe("/bucket/run/a", b"1")
    with (
        pytest.raises(Error, match=r"^'memory://bucket/run/a' is bad"),
        fetched("memory://bucket/run") as path,
    ):
        raise Error("corrupt", f"{str(path / 'a')!r} is bad")


def test_bad_urls(store, monkeypatch):
    assert refusal("memory://me:password@bucket/run?signature=1") == (
        "not-found: There is nothing at 'memory://bucket/run'."
    )
    assert "bad-argument" in refusal("nonsense://bucket/run")
    assert "bad-argument" in refusal("")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "`remote` extra" in refusal("memory://bucket/run")

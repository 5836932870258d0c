import dataclasses
import json
import zipfile

import pytest

from pipeline.data import download
from pipeline.filesystem.files import file_sha256
from servers import FaultyProxy, FileServer, serving


@pytest.fixture
def site(scenes, monkeypatch, tmp_path):
    """Small archives laid out as COCO's are. Members can be added to the labels' archive."""

    def build(**extra_members):
        members = {
            "annotations": {
                **{
                    f"annotations/instances_{s}2017.json": (scenes / f"annotations/instances_{s}.json").read_bytes()
                    for s in ("train", "val")
                },
                "annotations/captions_val2017.json": b"{}",
                **extra_members,
            },
            **{
                f"{s}2017": {f"{s}2017/{path.name}": path.read_bytes() for path in (scenes / s).iterdir()}
                for s in ("train", "val")
            },
        }
        archives = []
        for archive in download.COCO_2017:
            path = tmp_path / "site" / archive.path
            path.parent.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(path, "w") as packed:
                for name, content in members[archive.folder].items():
                    packed.writestr(name, content)
            archives.append(dataclasses.replace(archive, bytes=path.stat().st_size, sha256=file_sha256(path)))
        monkeypatch.setattr(download, "COCO_2017", archives)
        return tmp_path / "site"

    return build


def test_a_download_resumes_after_cuts_and_is_not_repeated(site, shards, cli, tmp_path):
    folder = site()
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/train2017.zip.part").write_bytes((folder / "zips/train2017.zip").read_bytes()[:1234])
    with serving(server := FileServer(folder)) as url, serving(FaultyProxy(url, ["cut", None, "cut", "cut"])) as faulty:
        cli("download", "coco", "out", "--mirror", faulty)
        requests = list(server.requests)
        assert "up to date" in cli("download", "coco", "out", "--mirror", faulty)
    assert server.requests == requests and ("/zips/train2017.zip", "bytes=1234-") in requests
    assert len(requests) == 6 == len(set(requests))
    fingerprints = [
        json.loads((root / "train/manifest.json").read_text())["fingerprint"] for root in (tmp_path / "out", shards)
    ]
    assert fingerprints[0] == fingerprints[1] and not list((tmp_path / "coco").glob("*.part"))


def test_an_altered_archive_is_refused_and_fetched_anew(site, cli, refused, tmp_path):
    archive = site() / "zips/val2017.zip"
    content = archive.read_bytes()
    archive.write_bytes(content[:500] + bytes(9) + content[509:])
    with serving(FileServer(tmp_path / "site", ranges=False)) as url:
        assert "val2017.zip arrived with the wrong SHA-256" in refused("download", "coco", "out", "--mirror", url)
        assert not (tmp_path / "coco/val2017").exists()
        archive.write_bytes(content)
        cli("download", "coco", "out", "--mirror", url)


@pytest.mark.parametrize("member", ["../escaped", "annotations/instances_/../../../escaped"])
def test_an_archive_cannot_write_outside_its_folder(member, site, refused, tmp_path):
    with serving(FileServer(site(**{member: b"x"}))) as url:
        assert "outside annotations/" in refused("download", "coco", "out", "--mirror", url)
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path / "coco/annotations").exists()

import shutil

import pytest

from pipeline.data.records import LabelSet
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.evaluation.diagnosis import read_diagnosis, write_diagnosis
from pipeline.evaluation.scene import Detection, Scene
from pipeline.evaluation.scoring import score_scene
from support import micro_settings

NAMES = ["<script>alert(1)</script>", "=1+1 $x_{$ \x07猫", "{{ 7*7 }}"]


def test_the_diagnosis_counts_known_errors(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.evaluation.scene._CHUNK_BOXES", 20)
    val = ShardSet(Folder(shards / "val"))
    truth = LabelSet("val", val.manifest.classes, val.manifest.category_ids, [sample.labels for sample in val])
    found = [
        Detection(image.image_id, box.category_id, box.bbox, 0.8) for image in truth.images for box in image.annotations
    ]
    total, real = len(found), found[0].category_id
    found[0].category_id = wrong = real % 3 + 1
    found += [Detection(image.image_id, 1, (0, 0, 3, 3), 0.3) for image in truth.images]
    write_diagnosis(Scene.of(truth, found), val, 100, tmp_path)
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.best_conf == 0.8 and diagnosis.f1[20] < diagnosis.f1[50] > 0.9 and diagnosis.f1[81] == 0
    assert [entry for entry in diagnosis.confusions if entry[0] != entry[1]] == [(real - 1, wrong - 1, 1)]
    assert sum(count for _, _, count in diagnosis.confusions) == total
    assert [(image.file_name, image.misses, image.false_alarms) for image in diagnosis.worst] == [
        (truth.images[0].file_name, 1, 1)
    ]
    (worst,) = diagnosis.worst
    assert [box.is_matched for box in worst.truth] == [False] + [True] * (len(worst.truth) - 1)
    assert [box.is_matched for box in worst.predicted] == [box.is_matched for box in worst.truth]
    rates = diagnosis.rates[diagnosis.classes[real - 1]]
    assert (rates.conf, rates.precision, rates.recall) == (0.8, 1, pytest.approx(1 - 1 / rates.boxes, abs=1e-4))
    area = sum(map(sum, diagnosis.precisions.values())) / (3 * 101)
    assert area == pytest.approx(score_scene(Scene.of(truth, found))["AP50"], abs=1e-4)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_opens_alone_and_names_stay_text(model, dataset, edit_labels, cli, tmp_path):
    from playwright.sync_api import sync_playwright

    def rename(labels):
        labels["categories"] = [{"id": number, "name": name} for number, name in enumerate([*NAMES, "unseen"], 1)]
        for image in labels["images"]:
            image["file_name"] = (folder / image["file_name"]).rename(folder / f"<b>{image['file_name']}").name

    for folder in (dataset / "train", dataset / "val"):
        edit_labels(rename, folder.name)
    cli("shard", dataset, "out")
    cli("train", "quick", *micro_settings(tmp_path / "out", "<i>run", f"model.weights={model}", "eval.every_steps=6"))
    cli("eval", "<i>run")
    report = shutil.move(tmp_path / "<i>run/report.html", tmp_path / "alone.html")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        for kind in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.goto(report.as_uri())
        assert events == [report.as_uri()]
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) == 7 + 6 + 1 and all(widths)
        assert page.locator("script, b, i").count() == 0
        text = page.inner_text("body")
    assert all(name in text for name in [*NAMES, "<i>run", "<b>0000", "unseen\tabsent"])

"""How far AP would move on other images of the same kind: a bootstrap over the images."""

from collections import defaultdict

import numpy as np

from pipeline.evaluation.matching import matched
from pipeline.evaluation.scene import Scene

_RESAMPLES = 200
_MOST_IMAGES, _LEAST_IMAGES, _MOST_DETECTIONS = 1000, 30, 100_000


def ap_interval(scene: Scene, ap: float | None, limit: int) -> list[float] | None:
    """A 95% interval. Of many images a sample is resampled, and its spread is scaled by the root of its share."""
    total, rng = len(scene.images), np.random.default_rng(0)
    count = min(total, _MOST_IMAGES, max(_LEAST_IMAGES, _MOST_DETECTIONS * total // max(1, len(scene.rows))))
    if ap is None or total < 2:
        return None
    sample = np.sort(rng.choice(total, count, replace=False))
    weights = np.zeros((_RESAMPLES, total + 1), np.float32)  # how often each image is drawn, by its number
    weights[:, sample + 1] = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES)

    by_class = defaultdict(list)
    for dataset, rows in scene.chunks(sample):
        for entry in filter(None, matched(dataset, scene.rows[rows], limit).eval_imgs):
            by_class[entry["category_id"]].append(entry)
    aps = np.ma.masked_invalid([_class_aps(entries, weights) for entries in by_class.values()]).mean(axis=0)
    if not len(aps := np.ma.compressed(aps)):
        return None
    ends = ap + (np.quantile(aps, [0.025, 0.975]) - np.median(aps)) * np.sqrt(count / total)
    return ends.clip(0, 1).round(4).tolist()


def _class_aps(entries: list[dict], weights: np.ndarray) -> np.ndarray:
    """One class's AP in each resample, or NaN where it has no box. An entry is one image's matches."""
    labelled = weights[:, [entry["image_id"] for entry in entries]] @ [
        entry["gtIgnore"].count(False) for entry in entries
    ]
    labelled[labelled == 0] = np.nan
    if not (entries := [entry for entry in entries if entry["dtScores"]]):
        return 0 * labelled
    order = np.argsort(np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")[::-1]
    images = np.repeat([entry["image_id"] for entry in entries], [len(entry["dtScores"]) for entry in entries])[order]
    hits, ignored = (np.hstack([entry[key] for entry in entries])[:, order] > 0 for key in ("dtMatches", "dtIgnore"))
    shown, areas = weights[:, images].cumsum(axis=1), []
    for is_hit, is_ignored in zip(hits, ignored, strict=True):  # by IoU threshold
        events = np.flatnonzero(is_hit | is_ignored)
        gains, skips = (weights[:, images[events]] * flags[events] for flags in (~is_ignored, is_ignored))
        precisions = gains.cumsum(axis=1) / (shown[:, events] - skips.cumsum(axis=1)).clip(1)
        areas.append((gains * np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]).sum(axis=1))
    return np.mean(areas, axis=0) / labelled

"""The images that a run with no validation set holds out. They are chosen once, and recorded in its folder."""

import dataclasses

from pipeline.data.near_duplicates import choose_held_out
from pipeline.data.splits import require_validation_boxes
from pipeline.filesystem.files import write_json
from pipeline.planning.plan import Plan
from pipeline.store.run_folder import HeldOutImage


def with_hold_out(plan: Plan) -> Plan:
    """Only the holder of the run may call this. The plan has come with the last images held out, as version 1 did."""
    run, is_new = plan.run, not (plan.run.has_results() and plan.run.holdout_file.exists())
    positions = (
        choose_held_out(plan.train.whole, len(plan.val), plan.card.tones) if is_new else run.held_out_positions()
    )
    if not positions:
        return plan
    train, val = plan.train.whole.split_off(positions)
    if is_new:
        require_validation_boxes(val)
        images = zip((sample.labels for sample in val), positions, strict=True)
        write_json(run.holdout_file, [HeldOutImage(image.image_id, image.file_name, at) for image, at in images])
    return dataclasses.replace(plan, train=train, val=val)

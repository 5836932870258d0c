import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.imaging import boxes

coco_boxes = st.lists(st.tuples(*[st.integers(-50, 500)] * 2, *[st.integers(0, 300)] * 2), max_size=6)


@given(coco_boxes)
def test_forms_convert_both_ways(rows):
    assert boxes.coco_from_corners(boxes.corners_from_coco(rows)).tolist() == [list(row) for row in rows]


@given(coco_boxes)
def test_mirroring_keeps_sizes_and_undoes_itself(rows):
    corners = boxes.corners_from_coco(rows)
    mirrored = boxes.mirror(corners, 640)
    assert np.array_equal(boxes.sizes(mirrored), boxes.sizes(corners))
    assert np.array_equal(mirrored[:, 0], 640 - corners[:, 2])
    assert np.array_equal(boxes.mirror(mirrored, 640), corners)


@given(coco_boxes)
def test_clipped_boxes_lie_inside_and_never_turn_over(rows):
    clipped = boxes.clip(boxes.corners_from_coco(rows), (10, 20, 300, 200))
    assert (clipped >= (10, 20, 10, 20)).all() and (clipped <= (300, 200, 300, 200)).all()
    assert (boxes.sizes(clipped) >= 0).all()

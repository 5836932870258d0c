"""What `Detector` does before and after the network, as ONNX functions. Tests hold the two to the same boxes.

Sizes here are (height, width), as ONNX's shapes are. A row is a box's corners, its score, its class, and the corners
of the region that its canvas showed.
"""

from onnxscript import BOOL, DOUBLE, FLOAT, INT64, UINT8, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from pipeline.imaging.images import PADDING
from pipeline.inference.merging import EDGE_SHARE

steps = Opset("yolov3", 1)  # Its function `network` is added at export.


@script(steps)
def as_corners(size: INT64) -> FLOAT:
    """From height and width to x, y, x, y."""
    return op.Cast(op.Gather(size, op.Constant(value_ints=[1, 0, 1, 0])), to=FLOAT.dtype)


@script(steps)
def scaled(size: INT64, scale: DOUBLE) -> INT64:
    return op.Max(op.Cast(op.Round(op.CastLike(size, scale) * scale), to=INT64.dtype), 1)


@script(steps)
def bilinear(pixels: FLOAT, size: INT64) -> FLOAT:
    shape = op.Concat(op.Shape(pixels, end=2), size, axis=0)
    return op.Floor(op.Resize(pixels, None, None, shape, mode="linear") + 0.5)


@script(steps)
def resized(image: UINT8, size: INT64) -> FLOAT:
    pixels = op.Cast(op.Transpose(op.Unsqueeze(image, [0]), perm=[0, 3, 1, 2]), to=FLOAT.dtype)
    is_large = op.ReduceMin(op.Shape(pixels, start=2) / size, keepdims=0) >= 2
    while is_large:
        pixels = bilinear(pixels, op.Shape(pixels, start=2) / 2)
        is_large = op.ReduceMin(op.Shape(pixels, start=2) / size, keepdims=0) >= 2
    return bilinear(pixels, size)


@script(steps)
def best_apart(boxes: FLOAT, scores: FLOAT, conf: FLOAT, iou: FLOAT, limit: INT64) -> FLOAT:
    chosen = op.NonMaxSuppression(boxes, op.Transpose(scores, perm=[0, 2, 1]), limit, iou, conf)
    cells, classes = op.Gather(chosen, [2], axis=1), op.Gather(chosen, [1], axis=1)
    kept_scores = op.GatherND(op.Squeeze(scores, [0]), op.Concat(cells, classes, axis=1))
    corners = op.GatherND(op.Squeeze(boxes, [0]), cells)
    rows = op.Concat(corners, op.Unsqueeze(kept_scores, [1]), op.CastLike(classes, corners), axis=1)
    _, best = op.TopK(kept_scores, op.Min(op.Shape(kept_scores), limit))
    return op.Gather(rows, best)


@script(steps)
def search(
    pixels: FLOAT, origin: INT64, image_size: INT64, size: INT64, conf: FLOAT, iou: FLOAT, limit: INT64
) -> FLOAT:
    """The rows found on a canvas that has the top left of `pixels` at `origin`."""
    scaled_size, axes = op.Shape(pixels, start=2), op.Constant(value_ints=[2, 3])
    shown = op.Slice(pixels, op.Max(-origin, 0), size - origin, axes)
    before = op.Max(origin, 0)
    bars = op.Concat(before, size - before - op.Shape(shown, start=2), axis=0)
    canvas = op.Pad(shown, bars, op.Cast(PADDING, to=FLOAT.dtype), axes)
    boxes, scores = steps.network(op.Reshape(canvas, op.Concat(op.Shape(pixels, end=2), size, axis=0)) / 255.0)
    rows = best_apart(boxes, scores, conf, iou, limit)

    scale, offset = as_corners(scaled_size) / as_corners(image_size), as_corners(origin)
    canvas_corners = as_corners(size) * op.Constant(value_floats=[0.0, 0.0, 1.0, 1.0])
    region = op.Min(op.Max((canvas_corners - offset) / scale, 0.0), as_corners(image_size))
    corners = op.Max((rows[:, :4] - offset) / scale, op.Tile(region[:2], [2]))
    corners = op.Min(corners, op.Tile(region[2:], [2]))
    inside = op.ReduceMin(corners[:, 2:] - corners[:, :2], [1], keepdims=0) > 0.0
    return op.Compress(op.Concat(corners, rows[:, 4:], op.Expand(region, op.Shape(corners)), axis=1), inside, axis=0)


@script(steps)
def stretch(image: UINT8, size: INT64, conf: FLOAT, iou: FLOAT, limit: INT64) -> FLOAT:
    return search(resized(image, size), size * 0, op.Shape(image, end=2), size, conf, iou, limit)


@script(steps)
def letterbox(image: UINT8, size: INT64, conf: FLOAT, iou: FLOAT, limit: INT64) -> FLOAT:
    image_size = op.Shape(image, end=2)
    scale = op.ReduceMin(op.Cast(size, to=DOUBLE.dtype) / op.Cast(image_size, to=DOUBLE.dtype))
    target = scaled(image_size, scale)
    return search(resized(image, target), (size - target) / 2, image_size, size, conf, iou, limit)


@script(steps)
def outward(corners: FLOAT) -> FLOAT:
    """In this form a larger number is further out, on all four sides. It is its own inverse."""
    return corners * op.Constant(value_floats=[-1.0, -1.0, 1.0, 1.0])


@script(steps)
def area(sides: FLOAT) -> FLOAT:
    return op.ReduceProd(op.Relu(sides[:, 2:] + sides[:, :2]), [1], keepdims=0)


@script(steps)
def cut_sides(box: FLOAT, seen: FLOAT, whole: FLOAT, margin: FLOAT) -> BOOL:
    return op.And(op.Abs(box - seen) < margin, op.Abs(seen - whole) > margin)


@script(steps)
def same_object(box: FLOAT, seen: FLOAT, kind: FLOAT, others: FLOAT, iou: FLOAT) -> BOOL:
    shared_view = op.Min(seen, others[:, 6:])
    ours, theirs = op.Min(box, shared_view), op.Min(others[:, :4], shared_view)
    common = area(op.Min(ours, theirs))
    return op.And(op.Gather(others, 5, axis=1) == kind, common > iou * (area(ours) + area(theirs) - common))


@script(steps)
def has_any(flags: BOOL) -> BOOL:
    return op.ReduceSum(op.Cast(flags, to=INT64.dtype), keepdims=0) > 0


@script(steps)
def merge_tiles(rows: FLOAT, regions: FLOAT, iou: FLOAT, limit: INT64) -> FLOAT:
    tiles = outward(regions)
    whole, margin = op.ReduceMax(tiles, [0]), op.ReduceMax(tiles[:, 2:] + tiles[:, :2]) * EDGE_SHARE
    boxes, views = outward(rows[:, :4]), outward(rows[:, 6:])
    cut = cut_sides(boxes, views, whole, margin)
    needed = op.Unsqueeze(boxes + op.Where(cut, margin * 2.0, margin * -0.5), [1])
    is_held = op.ReduceMax(op.ReduceMin(tiles - needed, [2], keepdims=0), [1], keepdims=0) >= 0.0
    is_scrap = op.And(is_held, op.ReduceSum(op.CastLike(cut, rows), [1], keepdims=0) > 0.0)
    waiting = op.Compress(op.Concat(boxes, rows[:, 4:6], views, axis=1), op.Not(is_scrap), axis=0)
    _, order = op.TopK(op.Gather(waiting, 4, axis=1), op.Shape(waiting, end=1))
    waiting, kept = op.Gather(waiting, order), op.Slice(rows, [0, 0], [0, 6])
    goes_on = op.Size(waiting) > 0
    while goes_on:
        box, label, seen = waiting[:1, :4], waiting[:1, 4:6], waiting[:1, 6:]
        waiting, kind = waiting[1:], op.Gather(label, 1, axis=1)
        same = same_object(box, seen, kind, waiting, iou)
        has_twins = has_any(same)
        while has_twins:
            twins, waiting = op.Compress(waiting, same, axis=0), op.Compress(waiting, op.Not(same), axis=0)
            furthest = op.ArgMax(twins[:, 6:], axis=0)
            twin_seen = op.GatherElements(twins[:, 6:], furthest)
            grows = op.And(cut_sides(box, seen, whole, margin), twin_seen > seen)
            box = op.Where(grows, op.GatherElements(twins[:, :4], furthest), box)
            seen = op.Where(grows, twin_seen, seen)
            same = same_object(box, seen, kind, waiting, iou)
            has_twins = has_any(same)
        kept = op.Concat(kept, op.Concat(outward(box), label, axis=1), axis=0)
        goes_on = op.And(op.Size(waiting) > 0, op.Squeeze(op.Shape(kept, end=1) < limit))
    return kept


@script(steps)
def tiled(image: UINT8, size: INT64, conf: FLOAT, iou: FLOAT, limit: INT64, scale: DOUBLE, overlap: DOUBLE) -> FLOAT:
    """One tile at a time, so that memory does not grow with the image."""
    image_size = op.Shape(image, end=2)
    target = scaled(image_size, scale)
    pixels, spare = resized(image, target), op.CastLike(op.Max(target - size, 0), scale)
    gaps = op.Ceil(spare / (op.CastLike(size, scale) * (1.0 - overlap)))
    counts, pitch = op.CastLike(gaps, size) + 1, spare / op.Max(gaps, 1.0)
    zoom = as_corners(target) / as_corners(image_size)
    rows = op.ConstantOfShape(op.Constant(value_ints=[0, 10]))
    regions = op.ConstantOfShape(op.Constant(value_ints=[0, 4]))
    for number in range(op.ReduceProd(counts, keepdims=0)):
        position = op.Concat(number / counts[1:], op.Mod(number, counts[1:]), axis=0)
        start = op.CastLike(op.Round(op.CastLike(position, pitch) * pitch), size)
        region = op.Concat(as_corners(start)[:2], as_corners(op.Min(start + size, target))[2:], axis=0) / zoom
        rows = op.Concat(rows, search(pixels, -start, image_size, size, conf, iou, limit), axis=0)
        regions = op.Concat(regions, op.Unsqueeze(region, [0]), axis=0)
    return merge_tiles(rows, regions, iou, limit)


@script(steps)
def columns(rows: FLOAT) -> tuple[FLOAT, FLOAT, INT64]:
    return rows[:, :4], op.Gather(rows, 4, axis=1), op.Cast(op.Gather(rows, 5, axis=1), to=INT64.dtype)

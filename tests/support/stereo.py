"""Small stereo datasets on disk, synthetic network weights, and a baseline EPE."""

import zlib

import numpy as np
import torch
from PIL import Image

from harness_stereo.data.synthetic_street import street

VIEW = np.random.default_rng(0).integers(64, 192, (6, 8, 3), dtype=np.uint8)
DISPARITY = np.arange(48, dtype=np.float32).reshape(6, 8) * 0.75
CALIBRATION = """calib_time: 09-Jan-2012 13:57:47
P_rect_02: 7.215377e+02 0 609.5593 44.85728 0 721.5377 172.854 0.2 0 0 1 0.003
P_rect_03: 7.215377e+02 0 609.5593 -339.5242 0 721.5377 172.854 2.2 0 0 1 0.003
"""


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def save_pfm(path, values, byte_order):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = f"Pf\n{values.shape[1]} {values.shape[0]}\n{-1.0 if byte_order == '<' else 1.0}\n"
    path.write_bytes(header.encode() + values[::-1].astype(f"{byte_order}f4").tobytes())


def write_kitti(root, scenes=4):
    directory, encoded = root / "training", (DISPARITY * 256).astype(np.uint16)
    objects = np.zeros((6, 8), np.uint8)
    objects[4:] = 3
    files = {
        "image_2": VIEW,
        "image_3": 255 - VIEW,
        "disp_occ_0": encoded,
        "disp_noc_0": encoded * (np.arange(8) > 1),
        "obj_map": objects,
    }
    (directory / "calib_cam_to_cam").mkdir(parents=True)
    for scene in range(scenes):
        for name, pixels in files.items():
            save_image(directory / name / f"{scene:06}_10.png", pixels)
        save_image(directory / "image_2" / f"{scene:06}_11.png", VIEW)
        (directory / "calib_cam_to_cam" / f"{scene:06}.txt").write_text(CALIBRATION)
    return root


# (key prefix, key suffix, gain) with which the golden files' weights were generated. The first
# match applies, and the default is 1.
WEIGHT_GAINS = [
    ("RCNN_kpts.", "", 1.5),
    ("RCNN_rpn.RPN_bbox_pred_left_right.weight", "", 0.25),
    ("kpts_class.weight", "", 0.25),
    ("RCNN_layer0.0.weight", "", 0.02),
    ("RCNN_", "bn3.weight", 0.3),
    ("", "bn3.weight", 0.5),
    ("aggregation.final_conv", "", 0.5),
    ("refinement", "bn2.weight", 0.5),
    ("feature_extraction.layer", "conv2.1.weight", 0.3),
    ("classif", ".2.weight", 16),
]


def generate_weight(key, shape):
    """Return the deterministic float64 values that the golden files use for the weight `key`."""
    z = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("num_batches_tracked"):
        return 0 * z
    if key.endswith("running_var"):
        return np.exp(0.2 * z)
    if key.endswith(("running_mean", "bias")):
        return 0.1 * z
    gains = (g for start, end, g in WEIGHT_GAINS if key.startswith(start) and key.endswith(end))
    return next(gains, 1) * (1 + 0.1 * z if len(shape) == 1 else z / np.sqrt(np.prod(shape[1:])))


def fill_weights(state):
    """Overwrite each tensor of the state dict `state` with `generate_weight`'s values."""
    for key, tensor in state.items():
        tensor.copy_(torch.as_tensor(generate_weight(key, tuple(tensor.shape))))


def read_key_shapes(reference, name):
    """Return the published checkpoint's shapes by key, formatted as by `format_key_shapes`."""
    lines = (reference / f"{name}.keys.tsv").read_text().splitlines()[1:]
    return dict(line.split("\t") for line in lines)


def format_key_shapes(state):
    return {key: "x".join(map(str, tensor.shape)) or "scalar" for key, tensor in state.items()}


def compute_row_median_epe(count):
    """The EPE of an oracle that knows the median of each row of each rendered test scene."""
    maps = torch.stack([street().test.read(n).truth["disparity"] for n in range(count)])
    maps = maps.where(maps > 0, torch.nan)
    return float((maps - maps.nanmedian(2, keepdim=True).values).abs().nanmean((1, 2)).mean())

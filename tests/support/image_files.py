"""Small images, and writers of dataset files."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

IMAGES = np.random.default_rng(0).integers(0, 256, (150, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(150) % 10


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def write_parquet(path, rows=slice(None), label="label", labels=LABELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": encode_png(image), "path": None} for image in IMAGES[rows]]
    pq.write_table(pa.table({"img": images, label: labels[rows]}), path, row_group_size=100)
    return path

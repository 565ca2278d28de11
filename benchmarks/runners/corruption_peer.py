"""Runs imagecorruptions-imaug in its own environment: `corruption_peer.py IMAGES.npy OUT.npy`.

For each input line "NAME SEVERITY", it writes the corrupted images and prints their CPU time.
"""

import sys
import time

import cv2
import numpy as np
from imagecorruptions import corrupt

if __name__ == "__main__":
    cv2.setNumThreads(1)
    np.random.seed(0)
    images = np.load(sys.argv[1])
    for name, severity in map(str.split, sys.stdin):
        if severity == "1":
            corrupt(images[0], 1, name)  # compiles and warms up
        start_time = time.process_time()
        outputs = [corrupt(image, int(severity), name) for image in images]
        seconds = time.process_time() - start_time
        np.save(sys.argv[2], outputs)
        print(seconds, flush=True)

"""Compute heads with OpenCV 4's Darknet reader: python make_darknet_reference.py NET.cfg NET.weights OUT.npz

OpenCV 5 has no such reader, so run this in an environment of its own.
"""

import re
import sys
from pathlib import Path

import cv2
import numpy as np

cfg, weights, out = sys.argv[1:]
sections = re.findall(r"^\[(\w+)\]", Path(cfg).read_text(), re.MULTILINE)[1:]
net = cv2.dnn.readNetFromDarknet(cfg, weights)
image = np.random.default_rng(0).random((1, 3, 64, 64), np.float32)
net.setInput(image)
# Each head is the last layer that OpenCV made for the section before a [yolo].
ends = [place - 1 for place, kind in enumerate(sections) if kind == "yolo"]
names = net.getLayerNames()
heads = net.forward([names[names.index(f"permute_{end + 1}") - 1] for end in ends])
np.savez_compressed(out, image=image, **{f"head{n}": head for n, head in enumerate(sorted(heads, key=np.size))})

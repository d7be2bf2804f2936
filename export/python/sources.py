"""From what the user names to images and frames."""

import glob
import os
from pathlib import Path

import cv2

from yolotiny.errors import YolotinyError, log
from yolotiny.images.finding import is_image_file, list_files
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.decoders import OpenCvDecoder
from yolotiny.predicting.video.live import LiveVideo, live_address, live_label


# These three take the place of yolotiny's own, which need more than OpenCV.
def open_decoder(path, container):
    # An absolute path cannot be taken for a URL.
    return OpenCvDecoder(os.path.abspath(path))


def is_motion_jpeg(data):
    return False


def install_line(package):
    return "ffmpeg -i VIDEO -c:v libx264 copy.mp4"


def files_named(given):
    """Return the images in a folder, the images and videos that match a pattern, or else the path itself."""
    if os.path.isdir(given):
        files = list_files(given)
        found = list(filter(is_image_file, files))
        for video in filter(is_video_file, sorted(set(files) - set(found))):
            log.warning("%s is skipped: from a folder, only images are taken. Name it, or use a pattern.", video)
    elif glob.has_magic(given) and not os.path.lexists(given):
        files = map(Path, sorted(glob.glob(given, recursive=True)))
        found = [file for file in files if file.is_file() and (is_image_file(file) or is_video_file(file))]
    else:
        return [given]
    if not found:
        raise YolotinyError(f"{given} holds or matches no images. Check the path.")
    return list(map(str, found))


def find_sources(named):
    """Return the files, and the cameras and streams."""
    files = []
    live = []
    for source in named:
        address = live_address(source)
        if address is None:
            files += files_named(os.fspath(source))
        else:
            live.append(LiveVideo(address, live_label(address)))
    labels = [video.label for video in live]
    for place, video in enumerate(live):
        # A recorder's streams differ only after the `?`, which a label leaves out.
        if labels.count(labels[place]) > 1:
            video.label += f"#{labels[: place + 1].count(labels[place])}"
    return files, live


def connect(video):
    """Open a camera or a stream. Of a file at a URL, most frames would be dropped."""
    if video.connect().reader.get(cv2.CAP_PROP_FRAME_COUNT) > 0 and isinstance(video.address, str):
        raise YolotinyError(f"{video.label} is a file, and not a live stream. Download it, and give its path.")

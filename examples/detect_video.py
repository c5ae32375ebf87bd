"""Follow what a detector sees in a video: say when each kind of object comes and goes.

    python detect_video.py yolov3-tiny.cfg yolov3-tiny.weights coco.names street.mp4 stills

The folder gets the first frame of each appearance, with its boxes. For a whole video with boxes
and a line of JSON a frame, use `recaffe detect`.
"""

import argparse
import sys
from pathlib import Path

from PIL import Image

from recaffe import RecaffeError
from recaffe.detection import Detector, draw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "weights", "names", "video", "stills"):
        parser.add_argument(name, type=Path)
    flags = parser.parse_args()

    detector = Detector(flags.model, flags.weights, names=flags.names, confidence=0.5)
    flags.stills.mkdir(parents=True, exist_ok=True)
    before: set[int] = set()
    for frame, found in detector.stream(flags.video):
        if frame.image is None:
            print(frame.error, file=sys.stderr)
            continue
        now = set(found.labels.tolist())
        for label in sorted(now ^ before):
            event = "appears" if label in now else "is gone"
            print(f"frame {frame.number}: {detector.names.get(label, label)} {event}")
        if now - before:
            red_first = draw(frame.image, found, detector.names)[..., ::-1]
            Image.fromarray(red_first).save(flags.stills / f"{frame.number:06}.jpg")
        before = now


if __name__ == "__main__":
    try:
        main()
    except RecaffeError as error:
        sys.exit(str(error))

import os
import subprocess
import sys

import numpy as np
import pytest

FORKS_AFTER_READING = """
import os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from recaffe.vision.clips import read_frames

with ThreadPoolExecutor(1) as thread:
    assert len(thread.submit(read_frames, Path(sys.argv[1]), [0, 1]).result()) == 2
    child = os.fork()
    if not child:
        os._exit(0)
    watchdog = threading.Timer(20, os.kill, (child, signal.SIGKILL))
    watchdog.start()
    status = os.waitpid(child, 0)[1]
    watchdog.cancel()
sys.exit(bool(status))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_can_fork_after_one_of_its_threads_has_read_video(tmp_path):
    av, path = pytest.importorskip("av"), tmp_path / "clip.mkv"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", width=64, height=64, pix_fmt="yuv420p")
        for _ in range(2):
            picture = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), format="bgr24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    subprocess.run([sys.executable, "-c", FORKS_AFTER_READING, path], check=True)

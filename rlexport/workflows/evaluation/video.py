"""Saving an evaluation's first episode as a video."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from rlexport.errors import Error, import_extra
from rlexport.formats.spaces import Array
from rlexport.isolation.guest.envs.making import is_env
from rlexport.isolation.guest.envs.rendering import require_render_mode
from rlexport.isolation.launcher import refusals_as_errors
from rlexport.storage.atomic import new_files
from rlexport.storage.paths import StrPath
from rlexport.workflows.evaluation.results import Evaluation, Score
from rlexport.workflows.evaluation.rollout import Job, Player, open_vector_env
from rlexport.workflows.outputs import output_file

# FFmpeg's codec and pixel format, by the file's suffix.
_FORMATS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}


class Video:
    """The first episode, played once more for its pictures, so that rendering can't change the returns."""

    def __init__(self, path: StrPath, job: Job) -> None:
        self._path, self._job = output_file(path, "--video", tuple(_FORMATS)), job
        self._av = import_extra("av", "video", "Saving a video")
        if is_env(job.options.env):
            with refusals_as_errors():
                require_render_mode(job.options.env)

    def save(self) -> Score:
        """Write the file, and return the score of the episode in it."""
        job = self._job
        with open_vector_env(job.options, job.spec) as vector_env:
            rate = vector_env.start_rendering()
            player = Player(job, vector_env)
            with new_files([self._path]) as (stage,), self._encoder(stage, rate) as add:
                # With its whole group, since the copies may share a global generator.
                scores = player.play(job.options.groups()[0], lambda: add(vector_env.frame()))
                score = next(score for score in scores if score.episode == 0)
                add(vector_env.frame())
        return score

    def check(self, filmed: Score, result: Evaluation) -> None:
        """Warn if the episode in the video is not the one that the result counts."""
        shown, counted = (
            (math.fsum(filmed.returns.values()), filmed.length),
            (result.returns[0], result.lengths[0]),
        )
        if shown != counted:
            logging.getLogger("rlexport").warning(
                "The video's episode has the return %.9g in %d steps, and the evaluation's first has %.9g in %d. "
                "The environment does not repeat an episode from its seed, or rendering changes it.",
                *shown,
                *counted,
            )

    @contextmanager
    def _encoder(self, stage: Path, rate: float) -> Iterator[Callable[[Array], None]]:
        av, suffix = self._av, self._path.suffix.lower()
        codec, pixels = _FORMATS[suffix]

        def add(frame: Array) -> None:
            # These codecs need even sizes. A later picture of another size is scaled to the first one's.
            frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

        try:
            with stage.open("wb") as file, av.open(file, "w", format=suffix[1:]) as container:
                stream = container.add_stream(codec, rate=Fraction(rate).limit_denominator(1001))
                stream.pix_fmt = pixels
                yield add
                container.mux(stream.encode())
        except av.FFmpegError as error:
            raise Error(
                "io", f"{self._path} can't be encoded: {error}. Try another of {', '.join(_FORMATS)}."
            ) from error

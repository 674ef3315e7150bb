"""One episode as an MP4 or a GIF, with no display."""

import inspect
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy import ndarray

from corral.control.config.env import EnvConfig
from corral.control.envs.base import LocalEnvs
from corral.control.envs.make import is_pettingzoo_name
from corral.core import references
from corral.core.errors import CorralError, InputError, describe, require_extra
from corral.core.log import log
from corral.functional.arrays import on_host
from corral.runtime.storage import files

_USUAL_RATE = 30
_MUJOCO_HINT = "\nWith no display, MuJoCo needs OSMesa (Debian's libosmesa6), or MUJOCO_GL=egl."
# Not SDL's "dummy" video driver, under which some envs, such as highway-env, draw nothing.
_OFF_SCREEN = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy"}
_PALETTE_A_FRAME = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},  # H.264 needs even sides.
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "output_params": ["-vf", _PALETTE_A_FRAME],
    },
}


@contextmanager
def recording(path: Path) -> Iterator[Callable[[LocalEnvs], None]]:
    """Gives a function that renders the first of some envs, and adds that frame to the video."""
    if path.suffix.lower() not in _ENCODINGS:
        raise InputError(f"A video's name must end in .mp4 or .gif (got {path}).")
    require_extra("video", "A video")
    with files.atomic_output(path) as draft, closing(_encoder(draft)) as encoder:
        next(encoder)
        is_blank = True

        def add_frame(envs: LocalEnvs) -> None:
            nonlocal is_blank
            frame, rate = render(envs)
            is_blank = is_blank and not frame.any()
            encoder.send((frame, rate))

        yield add_frame
    if is_blank:
        log.warning("Every frame that the env drew is black. Check its render(), and SDL_VIDEODRIVER if set.")


def takes_render_mode(env: EnvConfig) -> bool:
    """A factory that takes no `render_mode` may set it by itself."""
    if not references.is_code(env.id) or is_pettingzoo_name(env.id):
        return True
    parameters = inspect.signature(references.resolve(env.id, "env.id")).parameters.values()
    return any(own.name == "render_mode" or own.kind is own.VAR_KEYWORD for own in parameters)


def render(envs: LocalEnvs) -> tuple[ndarray, float]:
    """A frame, and the frames a second."""
    try:
        env = envs.first_env()
        picture = env.render()
        picture = picture[0] if isinstance(env, VectorEnv) and picture is not None else picture
    except NotImplementedError:
        picture = None
    except Exception as error:
        hint = _MUJOCO_HINT if "mujoco" in type(env.unwrapped).__module__ else ""
        raise CorralError(f"The env cannot render. {describe(error)}{hint}") from error
    frame = np.asarray(on_host(picture))
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] < 3:
        raise InputError(
            "The env draws no picture. With render_mode='rgb_array', its render() must return uint8 of the "
            "shape [height, width, 3], and a factory must take render_mode or set it."
        )
    return np.ascontiguousarray(frame[..., :3]), getattr(env, "metadata", {}).get("render_fps") or _USUAL_RATE


def _encoder(path: Path) -> Generator[None, tuple[ndarray, float], None]:
    """Is sent frames with their rate. The first sets the video's size and rate."""
    from imageio_ffmpeg import write_frames

    frame, rate = yield
    shape, encoding = frame.shape, _ENCODINGS[path.suffix.lower()]
    with closing(write_frames(path, shape[1::-1], fps=rate, macro_block_size=1, **encoding)) as writer:
        next(writer)
        while frame.shape == shape:
            writer.send(frame)
            frame, _ = yield
    raise InputError(f"The env's pictures must keep one size, and went from {shape} to {frame.shape}.")


@contextmanager
def off_screen() -> Iterator[None]:
    """Enter it before the env is first built: dm_control, for one, picks its renderer as it is imported."""
    is_headless = sys.platform == "linux" and "DISPLAY" not in os.environ
    settings = _OFF_SCREEN | ({"MUJOCO_GL": "osmesa"} if is_headless else {})
    added = settings.keys() - os.environ.keys()
    os.environ.update({name: settings[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]

"""Episodes in a window, at the env's own speed."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from corral.control.envs.base import LocalEnvs
from corral.control.export.video import render
from corral.core.errors import InputError, require_extra
from corral.core.log import log


class Closed(Exception):
    """The user has closed the window."""


@contextmanager
def showing(title: str) -> Iterator[Callable[[LocalEnvs], None]]:
    """Gives a function that draws the first of some envs."""
    require_extra("video", "--render")
    # SDL would otherwise draw where nobody can see.
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}:
        raise InputError("--render needs a display, and there is none. Use --video FILE.mp4.")
    import pygame

    clock = pygame.time.Clock()

    def show(envs: LocalEnvs) -> None:
        frame, rate = render(envs)
        picture, window = pygame.surfarray.make_surface(frame.swapaxes(0, 1)), pygame.display.get_surface()
        if window is None or window.size != picture.size:
            window = pygame.display.set_mode(picture.size)
            pygame.display.set_caption(title)
        window.blit(picture)
        pygame.display.flip()
        clock.tick(rate)
        if pygame.event.get(pygame.QUIT):
            raise Closed

    try:
        pygame.display.init()
    except pygame.error as error:
        raise InputError(f"--render cannot open a window ({error}). Use --video FILE.mp4.") from error
    log.info("Close the window to get the score")
    try:
        yield show
    finally:
        pygame.display.quit()

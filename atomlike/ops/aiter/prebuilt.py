"""Let AITER find the modules that were built when it was installed.

They are in its `jit` folder. With AITER_JIT_DIR set, AITER looks for modules only in that other folder, and
would build them all again there.
"""

import importlib.util
import logging
import sys
from contextlib import suppress
from pathlib import Path

from atomlike import envs

logger = logging.getLogger(__name__)


def jit_folder() -> Path | None:
    """The installed package's `jit` folder, found without importing AITER."""
    loaded = sys.modules.get("aiter")
    spec = loaded.__spec__ if loaded else importlib.util.find_spec("aiter")
    if spec is None or not spec.submodule_search_locations:
        return None
    return Path(spec.submodule_search_locations[0], "jit")


def link_modules() -> None:
    """Link each prebuilt module into AITER_JIT_DIR, unless that has a build of its own.

    If a module lacks code for this GPU, AITER replaces the link with a new build. Every rank calls this.
    """
    source, setting = jit_folder(), envs.foreign("AITER_JIT_DIR")
    if source is None or setting is None:
        return
    try:
        _link(source, Path(setting))
    except OSError as error:  # such as a volume that is read-only, or has no symbolic links
        logger.warning("cannot link AITER's prebuilt modules into %s: %s", setting, error)


def _link(source: Path, cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    for link in cache.glob("*.so"):
        # Another image may have left links to modules that this one lacks. AITER would write through them.
        with suppress(OSError):  # not a link, or another rank has removed it
            if link.readlink().parent == source and not link.exists():
                link.unlink()
    for module in source.glob("*.so"):
        if not (cache / "build" / module.stem).exists():  # AITER removes a module while it rebuilds it
            with suppress(FileExistsError):
                (cache / module.name).symlink_to(module)

"""Maps a file into memory, and keeps the mapping's contents if the file is then overwritten."""

import ctypes
import fcntl
import mmap
import os
import signal
import tempfile
import threading
import time
import warnings
import weakref
from contextlib import suppress
from io import BufferedReader

import numpy as np

_MAP_FIXED = 0x10
_POLL_SECONDS = 0.25


def _move_to_copy(pages: mmap.mmap) -> None:
    """Backs the same addresses with a nameless temporary file."""
    address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
    size, flags = ctypes.c_size_t(len(pages)), mmap.MAP_SHARED | _MAP_FIXED
    with tempfile.TemporaryFile() as copy:
        copy.write(pages)
        copy.flush()
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        moved = libc.mmap(address, size, mmap.PROT_READ, flags, copy.fileno(), ctypes.c_long(0))
        if moved != address.value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _watch(lease: int, mapping: "weakref.ref[mmap.mmap]", name: str) -> None:
    try:
        while mapping() is not None and fcntl.fcntl(lease, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
        if (pages := mapping()) is not None:
            _move_to_copy(pages)
    except OSError as error:
        message = f"{name} is being overwritten, and could not be copied first: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        with suppress(OSError):  # Linux takes a lease away if the copy is too slow
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        os.close(lease)


def map_file(file: BufferedReader) -> np.ndarray:
    """The file's bytes, read-only. They stay mapped as long as any view of them lives.

    Writing into a mapped file would change the weights, and truncating it would kill the process.
    So this takes a lease, which makes Linux hold a writer back until the contents have been copied.
    """
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    try:
        # A broken lease sends a signal. SIGURG is ignored, whereas the default one is fatal.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:  # only the file's owner gets a lease, and not on every file system
        pass
    else:
        arguments = os.dup(file.fileno()), weakref.ref(pages), file.name
        threading.Thread(
            target=_watch, args=arguments, name="paddle_moe lease", daemon=True
        ).start()
    return np.frombuffer(pages, np.uint8)

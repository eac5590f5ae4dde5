"""Why a cache or a hub did not provide a model."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_MAX_TIMEOUT_SECONDS = 86400


class Unavailable(Exception):
    """A cache or a hub cannot provide the model, so the next one is tried."""


class Absent(Unavailable):
    """A cache or a hub was reached, and does not have the model."""


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Classifies a hub client's errors, which come from several libraries with no common base.

    Every call of the hub is made inside this, so it also bounds the client's timeout.
    """
    from huggingface_hub import constants, errors  # slow to import, and a folder does not need it

    # People set this very high to mean no limit, and the HTTP client overflows past 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        yield
    except errors.GatedRepoError:
        raise Unavailable(
            "the repository is gated: accept its terms on the model's page, and set HF_TOKEN"
        ) from None
    except (LookupError, errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Absent("not there, or private") from None
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        # The text is matched because the clients wrap the system's error, or quote it from Rust.
        if any(os.strerror(number) in reason for number in _DISK_ERRORS):
            raise OSError(f"cannot store the download of {name}: {reason}") from None
        raise Unavailable(reason) from None

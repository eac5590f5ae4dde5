"""Reading a tokenizer's files, with errors that name them."""

from collections.abc import Iterator

from paddle_moe.config import CheckpointError, Config, ModelFile


def read_text(path: ModelFile) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def read_lines(path: ModelFile) -> Iterator[tuple[int, list[str]]]:
    """The line number and the whitespace-separated fields of each line that is not blank."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return ((number, fields) for number, line in lines if (fields := line.split()))


def read_token_ids(path: ModelFile, *, optional: bool = False) -> dict[str, int]:
    ids = dict(Config.read(path, optional=optional).items())
    for token, token_id in ids.items():
        if not token or type(token_id) is not int or token_id < 0:
            raise damaged(path, f"the token {token!r} has the id {token_id!r}")
    return ids


def damaged(path: ModelFile, reason: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}")

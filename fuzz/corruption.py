"""Random corruption of bytes and zip archives, independent of the file format."""

import io
import re
import zipfile
from collections.abc import Callable, Sequence
from random import Random


def corrupt_bytes(data: bytes, random: Random, tokens: Sequence[bytes] = (b"\0", b"\xff" * 8)) -> bytes:
    """Return `data` with a few random ranges changed, deleted, repeated or replaced by one of `tokens`."""
    for _ in range(random.choice([1, 1, 2, 5])):
        start = random.randint(0, len(data))
        stop = start + random.choice([0, 1, 1, 4, 30])
        replacement = random.choice(tokens)
        match random.randrange(12):
            case 0:
                stop, replacement = len(data), b""
            case 1 | 2:
                stop, replacement = start + 1, random.randbytes(1)
            case 3:
                replacement = b""
            case 4:
                replacement = data[start:stop] * random.choice([2, 3, 200])
            case 5 | 6 | 7 | 8 if words := list(re.finditer(rb"[\w.]+", data[:100_000])):
                start, stop = random.choice(words).span()
        data = data[:start] + replacement + data[stop:]
    return data


def corrupt_zip(data: bytes, random: Random, corrupt: Callable[[str, bytes], bytes]) -> bytes:
    """Return the archive `data`, with valid checksums, after one member is dropped or passed to `corrupt`.

    `corrupt` takes the member's name and content. Larger members are selected more often.
    """
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as original, zipfile.ZipFile(file, "w") as corrupted:
        (selected,) = random.choices(
            original.infolist(), [member.file_size**0.5 for member in original.infolist()]
        )
        for member in original.infolist():
            content = original.read(member)
            if member is not selected:
                corrupted.writestr(member, content)
            elif random.random() > 0.05:
                corrupted.writestr(member, corrupt(member.filename, content))
    return file.getvalue()

"""What a kill would leave of a folder, without killing anything."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

WRITES = (os, "fsync"), (Path, "rename"), (Path, "replace")


@contextlib.contextmanager
def copies_before(operations, folder):
    """Gives a list that gains a copy of `folder`, made beside it, before each of these operations."""
    moments = []

    def copying(operation):
        def copied(*arguments):
            moments.append(shutil.copytree(folder, folder.parent / str(len(moments))))
            return operation(*arguments)

        return copied

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in operations:
            patch.setattr(owner, name, copying(getattr(owner, name)))
        yield moments

"""Holds the public surface: whatever a release offered must still work.

The modules here describe the atomlike in this checkout as a list of named facts. Each folder in `snapshots/`
has the facts of one release, and files that the release shipped or wrote. `test_surface.py` requires that
every recorded fact still holds. Additions are allowed; a removal or a change fails, and names the item.

To add a release, run this in a built checkout of it, and commit the new folder:

    .venv/bin/python -m tests.release.record NAME

Never record an old snapshot again from newer code, and never edit a request or a case that a snapshot uses:
add another instead. If a released result was wrong and has been corrected, put its new line, below a comment
that gives the reason, in that snapshot's `amended.txt`.

These modules use only the `atomlike` command, HTTP and `atomlike.__all__`, so that they run on any release.
"""

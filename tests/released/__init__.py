"""Holds the code to what a release did: the files that it wrote still open, and jobs still give its results.

`stored/` and `record.json` come from commit 17dd3b4, by `write_stored.py` and `write_record.py`. Both are tied to the
values in `models.py`, so add models there and leave the existing ones as they are. Everything here uses only the
public API, and so runs on the released code too.
"""

"""Promptable detectors. A module here names its `Detector` subclass as `DETECTOR`, and every command then has it."""

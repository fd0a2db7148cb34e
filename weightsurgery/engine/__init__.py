"""Runs a plan of steps on threads and devices, in bounded memory."""

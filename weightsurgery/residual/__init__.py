"""Residuals: what a fine-tune changed, in memory and in every file format that holds one."""

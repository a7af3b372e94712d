"""Batches on disk: `files` is their format, `directory` says whose they are, `space` bounds them,
`journal` writes errors as they happen, and `adoption` delivers what dead processes left.
"""

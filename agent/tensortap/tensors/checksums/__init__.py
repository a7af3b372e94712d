"""Checksums of a model's parameters, which show corruption that no statistic would."""

"""The export recipes behind scripts/export.py. All but `catalog` run in its PyTorch environment."""

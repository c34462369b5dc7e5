"""Runs one recipe: python -m exporters NAME DIRECTORY [--tiny]."""

import sys
from pathlib import Path

import torch

from . import recipes
from .catalog import MODELS

model, directory, tiny = MODELS[sys.argv[1]], Path(sys.argv[2]), "--tiny" in sys.argv
torch.manual_seed(0)
with torch.no_grad():
    getattr(recipes, model.recipe)(model, directory, tiny or not model.source)
if tiny:
    recipes.remove_non_graph_files(directory)

# ALIAS: the whole file.
from harness.model.tensors import Tensors

Checkpoint = Tensors

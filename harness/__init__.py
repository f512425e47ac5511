"""Measure, verify and choose batching policies for text embeddings on CPUs.

The names exported here are the whole public Python interface. Submodules are private.
"""

from harness.core.batch import Batch, Layout
from harness.core.policy import Policy
from harness.core.request import Request
from harness.core.waiting import Waiting

__all__ = ["Batch", "Layout", "Policy", "Request", "Waiting"]

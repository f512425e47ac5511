# ALIAS: this whole file. Use harness.experiments.result.show_result.
from functools import partial

from harness.report.sections.outline import outline

brief = partial(outline, place="BRIEF")

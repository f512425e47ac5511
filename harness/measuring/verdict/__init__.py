"""From a result's figures to one answer: gates, comparisons, the ranking and its words."""

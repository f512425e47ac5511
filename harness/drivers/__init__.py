"""What feeds the scheduler: a virtual clock, a real clock, or live callers."""

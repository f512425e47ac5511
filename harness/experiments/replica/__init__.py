"""A whole replica, as its callers see it: the front process, the workers and their CPUs."""

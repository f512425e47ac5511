"""Built-in policies, real servers' rules, and loading a policy from its spec."""

"""The built-in policies. Each uses the public interface and nothing else."""

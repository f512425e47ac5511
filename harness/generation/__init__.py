"""The token-generation simulator."""

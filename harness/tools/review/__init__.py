"""Taking policies through the four release gates."""

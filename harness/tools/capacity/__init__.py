"""Finding the highest rate at which each policy holds the limits."""

"""The core's three commands, and what every experiment shares."""

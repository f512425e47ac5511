"""The one loop that feeds the scheduler, and what it needs: traffic, clocks and workers."""

"""A folder for each further job. The core reaches them only through `harness/tool_table.py`."""

"""Charts, as plain Plotly figures. Each is a pure function of a stored result."""

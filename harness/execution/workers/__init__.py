"""Workers for the loop. Each kind brings its clock."""

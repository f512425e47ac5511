"""Tables, sentences and charts that any job can use, and the formats that they are written in."""

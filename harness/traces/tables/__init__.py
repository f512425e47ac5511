"""Reading files of rows: CSV, TSV, JSON, JSON Lines and Parquet."""

"""The pinned encoder: manifest, download, tokenizer, graphs and cost model."""

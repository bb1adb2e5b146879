"""The data pipeline: files and tables -> rows -> records -> cached tokens -> batches."""

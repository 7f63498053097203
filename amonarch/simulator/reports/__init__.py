"""The model's results as figures, tables and traces."""

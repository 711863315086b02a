"""Image decoding, and the conversion of a data directory to a validated `DataSet`."""

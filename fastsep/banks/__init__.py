"""Banks of filters and their codes: data, operators and files."""

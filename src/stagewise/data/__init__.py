"""The column schema, feature matrices and row splits."""

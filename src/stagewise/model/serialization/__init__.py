"""Model files and pickle state. docs/model-format.md specifies the file format.

`model_file.save` and `model_file.load` are the entry points, and `spec` has the names that the format fixes.
Classes of higher layers are never imported: they are looked up by public name on the `stagewise` package.
"""

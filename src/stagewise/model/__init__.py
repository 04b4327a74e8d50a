"""Fitted ensembles: their representation, prediction, serialization and ONNX export. No training code."""

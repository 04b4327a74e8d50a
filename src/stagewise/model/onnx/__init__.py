"""Conversion of a fitted model to an ONNX graph. Only this package uses the optional ``onnx`` dependency."""

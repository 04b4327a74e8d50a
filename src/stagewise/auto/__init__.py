"""AutoBoost: model selection and blending by cross-validation."""

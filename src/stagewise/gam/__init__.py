"""GAMBoost: generalised additive models with pairs, fitted by bagged boosting."""

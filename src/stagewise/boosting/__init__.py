"""The boosting loop, the algorithms and weak learners that it combines, and probability calibration."""
